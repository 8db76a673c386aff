"""Stands for however a monorepo gets its Python: here, the active virtual environment."""

_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")
load("@rules_python//python:defs.bzl", "py_library", "py_runtime", "py_runtime_pair")

package(default_visibility = ["//visibility:public"])

# Empty, because the interpreter finds the environment's packages by itself.
py_library(name = "jax")

cc_library(name = "headers", hdrs = glob(["include/**"]), includes = ["include"])

py_runtime(name = "runtime", interpreter_path = "{python}", python_version = "PY3")

py_runtime_pair(name = "runtimes", py3_runtime = ":runtime")

toolchain(
    name = "toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)
"""

def _active_python_impl(ctx):
    environment = ctx.getenv("VIRTUAL_ENV")
    if not environment:
        fail("Activate a virtual environment that has jax and absl-py.")
    python = environment + "/bin/python"
    headers = ctx.execute([python, "-c", "import sysconfig; print(sysconfig.get_path('include'))"])
    ctx.symlink(headers.stdout.strip(), "include")
    ctx.file("BUILD.bazel", _BUILD.format(python = python))

active_python = repository_rule(_active_python_impl)
