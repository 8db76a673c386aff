load("//cuda:defs.bzl", "cuda_library")
load("//tools:cc.bzl", "cc_library", "cc_test")

cuda_library(
    name = "sm90",
    srcs = glob(
        [
            "*.cc",
            "*.cu",
            "*.cuh",
            "*.h",
        ],
        exclude = [
            "checks_test.cc",
            "products.h",
        ],
    ),
    hdrs = ["products.h"],
    archs = ["sm_90a"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//cuda/common",
        "//cuda/schedule",
        "//third_party:cutlass",
    ],
)

# What the streaming kernel borrows.
cc_library(
    name = "instructions",
    hdrs = [
        "pipeline.cuh",
        "wgmma.cuh",
    ],
    visibility = ["//cuda/serving:__pkg__"],
    deps = [
        "//cuda/common",
        "//cuda/schedule",
        "//third_party:cutlass",
    ],
)

cc_test(
    name = "checks_test",
    srcs = ["checks_test.cc"],
    deps = [":sm90"],
)
