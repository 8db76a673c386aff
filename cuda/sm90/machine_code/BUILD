load("//cuda:defs.bzl", "NEEDS_CUDA", "cuda_library")
load("//tests:defs.bzl", "pytest_tests")

cuda_library(
    name = "flawed_kernels",
    testonly = True,
    srcs = ["flawed_kernels.cu"],
    archs = ["sm_90a"],
)

pytest_tests(
    name = "machine_code_test",
    size = "small",
    srcs = ["machine_code_test.py"],
    data = [
        ":flawed_kernels_objects",
        "//cuda/serving:serving_objects",
        "//cuda/sm90:sm90_objects",
        "@te_jax_cuda//:disassemblers",
    ],
    env = {
        "DISASSEMBLERS": "$(rootpaths @te_jax_cuda//:disassemblers)",
        "FLAWED_OBJECTS": "$(rootpaths :flawed_kernels_objects)",
        "HOPPER_OBJECTS": "$(rootpaths //cuda/sm90:sm90_objects) $(rootpaths //cuda/serving:serving_objects)",
    },
    target_compatible_with = NEEDS_CUDA,
)
