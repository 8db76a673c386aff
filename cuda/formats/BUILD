load("//cuda:defs.bzl", "cuda_library")

cuda_library(
    name = "fp8",
    srcs = ["quantize.cu"],
    hdrs = ["quantize.h"],
    visibility = ["//cc/ffi:__pkg__"],
    deps = [
        "//cc/base",
        "//cuda/common",
    ],
)
