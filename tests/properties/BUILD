load("@rules_python//python:defs.bzl", "py_library")
load("//tests:defs.bzl", "pytest_tests")

py_library(
    name = "support",
    testonly = True,
    srcs = glob(["*.py"]),
    deps = [
        "//tests/layer:cases",
        "//tests/serving:cases",
    ],
)

pytest_tests(
    name = "properties",
    srcs = glob(["*_test.py"]),
    deps = [":support"],
)
