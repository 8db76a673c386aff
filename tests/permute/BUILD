load("//tests:defs.bzl", "pytest_tests")

pytest_tests(
    name = "permute",
    srcs = glob(["*_test.py"]),
    deps = ["//tests/layer:cases"],
)
