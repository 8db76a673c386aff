load("//cuda:defs.bzl", "cuda_library")
load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "warp_team",
    hdrs = ["warp_team.cuh"],
    visibility = ["//cuda/serving:__pkg__"],
    deps = ["//cuda/common"],
)

cuda_library(
    name = "router",
    srcs = ["router.cu"],
    hdrs = ["router.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        ":warp_team",
        "//cc/base",
        "//cuda/common",
    ],
)
