"""The layers under te_jax/_src."""

load("@rules_python//python:defs.bzl", "py_library")

def python_layer(name, **kwargs):
    """A py_library of the whole package, with a `wheel_files` group that needs no dependency."""
    sources = native.glob(["**/*.py"])
    py_library(name = name, srcs = sources, **kwargs)
    native.filegroup(name = "wheel_files", srcs = sources, visibility = ["//te_jax:__pkg__"])
