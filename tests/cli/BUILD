load("@rules_python//python:defs.bzl", "py_library")
load("//tests:defs.bzl", "pytest_tests")

py_library(
    name = "cluster_process",
    testonly = True,
    srcs = ["cluster_process.py"],
    deps = ["//te_jax"],
)

pytest_tests(
    name = "cli",
    srcs = glob(["*_test.py"]),
    deps = [
        ":cluster_process",
        "//te_jax:compat",
    ],
)
