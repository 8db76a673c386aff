load("//cuda:defs.bzl", "cuda_library")

cuda_library(
    name = "v1",
    srcs = [
        "add.cu",
        "add.h",
        "cublas.cc",
        "cublas.h",
        "grouped_gemm.cc",
    ],
    hdrs = ["grouped_gemm.h"],
    # Turing too, the oldest GPU that CUDA 13 supports.
    archs = [
        "compute_75",
        "sm_75",
        "sm_80",
        "sm_90",
    ],
    linkopts = ["-ldl"],
    visibility = ["//cc:__subpackages__"],
    deps = [
        "//cc/base",
        "//cuda/common",
        "//third_party:cublas",
    ],
)
