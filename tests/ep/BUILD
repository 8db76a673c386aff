load("@rules_python//python:defs.bzl", "py_library")
load("//tests:defs.bzl", "pytest_tests")

COMPILED_FOR_H100S = [
    "graphs_test.py",
    "memory_test.py",
    "stream_test.py",
]

py_library(
    name = "support",
    testonly = True,
    srcs = glob(
        ["*.py"],
        exclude = ["*_test.py"],
    ),
    visibility = [
        "//benchmarks:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//te_jax",
        "//tests/support",
    ],
)

pytest_tests(
    name = "ep",
    srcs = glob(
        ["*_test.py"],
        exclude = COMPILED_FOR_H100S,
    ),
    all_versions = [
        "dispatch_test.py",
        "fp8_test.py",
        "moe_test.py",
    ],
    deps = [":support"],
)

pytest_tests(
    name = "gpu_compiler",
    srcs = COMPILED_FOR_H100S,
    env = {"JAX_PLATFORMS": "cpu"},
    deps = [
        ":support",
        "//benchmarks:ep_memory_lib",
    ],
)
