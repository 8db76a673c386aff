load("//tests:defs.bzl", "pytest_tests")

pytest_tests(
    name = "experts",
    srcs = glob(["*_test.py"]),
    deps = ["//tests/layer:cases"],
)
