load("//cuda:defs.bzl", "cuda_library")

cuda_library(
    name = "ep",
    srcs = [
        "pack.cu",
        "plan.cu",
    ],
    hdrs = ["ep.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//cuda/common",
    ],
)
