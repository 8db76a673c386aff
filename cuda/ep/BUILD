load("//cuda:defs.bzl", "cuda_library")

cuda_library(
    name = "ep",
    srcs = [
        "itinerary.cu",
        "pack.cu",
    ],
    hdrs = ["ep.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//cuda/common",
    ],
)
