load("//cuda:defs.bzl", "cuda_library")

cuda_library(
    name = "routing",
    srcs = [
        "route.cu",
        "rows.cu",
        "sort.cu",
    ],
    hdrs = ["routing.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//cuda/common",
    ],
)
