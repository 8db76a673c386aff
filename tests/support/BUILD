load("@rules_python//python:defs.bzl", "py_library")

py_library(
    name = "support",
    testonly = True,
    srcs = glob(["*.py"]),
    visibility = ["//tests:__subpackages__"],
    deps = ["//te_jax"],
)
