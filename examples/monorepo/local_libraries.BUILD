load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

filegroup(
    name = "nvcc",
    srcs = glob([
        "cuda/bin/**",
        "cuda/nvvm/**",
    ]),
)

cc_library(
    name = "cuda_runtime",
    srcs = glob(["cuda/lib*/libcudart_static.a"])[:1],
    hdrs = glob(["cuda/include/**"]),
    includes = [
        "cuda/include",
        "cuda/include/cccl",  # Where CUDA 13 keeps CUB.
    ],
    linkopts = [
        "-ldl",
        "-lpthread",
        "-lrt",
    ],
)

[cc_library(
    name = name + "_headers",
    hdrs = glob([name + "/" + pattern for pattern in patterns]),
    includes = [name],
) for name, patterns in {
    "cublas": ["cublas*.h"],
    "cutlass": [
        "cute/**",
        "cutlass/**",
    ],
    "eigen": ["Eigen/**"],
    "pybind11": ["pybind11/**"],
    "xla_ffi": ["xla/ffi/api/*.h"],
}.items()]
