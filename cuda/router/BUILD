load("//cuda:defs.bzl", "cuda_library")

cuda_library(
    name = "router",
    srcs = ["router.cu"],
    hdrs = ["router.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//cuda/common",
    ],
)
