load("@rules_python//python:defs.bzl", "py_library")
load("//tests:defs.bzl", "pytest_tests")

py_library(
    name = "cases",
    testonly = True,
    srcs = [
        "cases.py",
        "oracle.py",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//te_jax",
        "//tests/support",
        "//third_party/pypi:pytest",
    ],
)

pytest_tests(
    name = "layer",
    srcs = glob(["*_test.py"]),
    all_versions = [
        "gradients_test.py",
        "selection_test.py",
        "totals_test.py",
    ],
    data = ["expected.npz"],
    deps = [
        ":cases",
        "//benchmarks:moe_layer_lib",
        "//tests/ep:support",
        "//third_party/pypi:optax",
    ],
)
