load("//tests:defs.bzl", "pytest_tests")

pytest_tests(
    name = "formats",
    srcs = glob(["*_test.py"]),
)
