load("@rules_python//python:defs.bzl", "py_library")
load("//tests:defs.bzl", "pytest_tests")

py_library(
    name = "cases",
    testonly = True,
    srcs = ["cases.py"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//te_jax",
        "//tests/layer:cases",
    ],
)

pytest_tests(
    name = "serving",
    srcs = glob(["*_test.py"]),
    deps = [
        ":cases",
        "//te_jax:flax",
        "//third_party/pypi:flatbuffers",
        "//third_party/pypi:orbax_checkpoint",
    ],
)
