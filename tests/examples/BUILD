load("//tests:defs.bzl", "pytest_tests")

pytest_tests(
    name = "examples",
    srcs = glob(["*_test.py"]),
    deps = [
        "//examples:generate",
        "//examples:train_moe",
        "//tests/hf:support",
    ],
)
