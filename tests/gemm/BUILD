load("@rules_python//python:defs.bzl", "py_library")
load("//tests:defs.bzl", "pytest_tests")

py_library(
    name = "cases",
    testonly = True,
    srcs = ["cases.py"],
    deps = [
        "//te_jax",
        "//tests/support",
        "//third_party/pypi:pytest",
    ],
)

pytest_tests(
    name = "gemm",
    srcs = glob(["*_test.py"]),
    all_versions = [
        "ragged_dot_test.py",
        "sharding_test.py",
    ],
    deps = [
        ":cases",
        "//tests/layer:cases",
    ],
)
