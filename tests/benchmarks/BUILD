load("//tests:defs.bzl", "pytest_tests")

pytest_tests(
    name = "benchmarks",
    srcs = ["grouped_gemm_test.py"],
    deps = ["//benchmarks:grouped_gemm_lib"],
)
