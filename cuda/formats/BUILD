load("//cuda:defs.bzl", "cuda_library")

cuda_library(
    name = "formats",
    srcs = ["fp8.cu"],
    hdrs = ["fp8.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//cuda/common",
    ],
)
