load("@rules_python//python:defs.bzl", "py_library")
load("//tests:defs.bzl", "pytest_tests")

py_library(
    name = "cases",
    testonly = True,
    srcs = ["cases.py"],
    deps = ["//tests/ep:support"],
)

pytest_tests(
    name = "meshes",
    srcs = glob(
        ["*_test.py"],
        exclude = ["collectives_test.py"],
    ),
    deps = [
        ":cases",
        "//te_jax:flax",
    ],
)

pytest_tests(
    name = "gpu_compiler",
    srcs = ["collectives_test.py"],
    env = {"JAX_PLATFORMS": "cpu"},
    deps = [
        ":cases",
        "//benchmarks:ep_memory_lib",
    ],
)
