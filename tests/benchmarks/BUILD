load("//tests:defs.bzl", "pytest_tests")

pytest_tests(
    name = "benchmarks",
    srcs = glob(["*_test.py"]),
    deps = [
        "//benchmarks:grouped_gemm_lib",
        "//benchmarks:lora_step",
        "//benchmarks:model_step_lib",
        "//benchmarks:serving_lib",
    ],
)
