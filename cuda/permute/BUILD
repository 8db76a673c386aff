load("//cuda:defs.bzl", "cuda_library")

cuda_library(
    name = "permute",
    srcs = [
        "rows.cu",
        "sort.cu",
    ],
    hdrs = ["permute.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//cuda/common",
    ],
)
