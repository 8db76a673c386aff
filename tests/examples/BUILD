load("@rules_python//python:defs.bzl", "py_library")
load("//tests:defs.bzl", "pytest_tests")

py_library(
    name = "tiny_granite",
    testonly = True,
    srcs = ["tiny_granite.py"],
    deps = ["//tests/hf:support"],
)

pytest_tests(
    name = "examples",
    srcs = glob(["*_test.py"]),
    deps = [
        ":tiny_granite",
        "//examples:finetune",
        "//examples:generate",
        "//examples:train_moe",
        "//tests/hf:support",
    ],
)
