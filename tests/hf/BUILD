load("@rules_python//python:defs.bzl", "py_library")
load("//tests:defs.bzl", "pytest_tests")

py_library(
    name = "support",
    testonly = True,
    srcs = [
        "folders.py",
        "mock_hub.py",
    ],
    data = glob([
        "checkpoints/**",
        "families/**",
        "quantized/**",
    ]),
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//te_jax:hf",
        "//third_party/pypi:pytest",
    ],
)

pytest_tests(
    name = "hf",
    srcs = glob(["*_test.py"]),
    deps = [
        ":support",
        "//tests/serving:cases",
        "//third_party/pypi:optax",
    ],
)
