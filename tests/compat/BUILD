load("@rules_python//python:defs.bzl", "py_library")
load("//tests:defs.bzl", "pytest_tests")

py_library(
    name = "modes",
    testonly = True,
    srcs = ["modes.py"],
    deps = ["//te_jax"],
)

pytest_tests(
    name = "compat",
    srcs = glob(["*_test.py"]),
    data = ["signatures.json"],
    deps = [
        ":modes",
        "//te_jax:compat",
        "//third_party:flax",
    ],
)
