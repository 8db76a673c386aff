load("//cuda:defs.bzl", "cuda_library")
load("//tools:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "schedule",
    hdrs = ["schedule.h"],
    deps = ["//cc/base"],
)

cuda_library(
    name = "portable",
    srcs = glob([
        "*.cu",
        "*.cuh",
    ]) + ["kernels.h"],
    hdrs = ["grouped_gemm.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        ":schedule",
        "//cc/base",
        "//cuda/common",
    ],
)

cc_test(
    name = "schedule_test",
    srcs = ["schedule_test.cc"],
    deps = [
        ":schedule",
        "//cc/base",
    ],
)
