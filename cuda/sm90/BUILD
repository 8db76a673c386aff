load("//cuda:defs.bzl", "cuda_library")
load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "schedule",
    hdrs = ["schedule.h"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//cc/base"],
)

_PUBLIC_HEADERS = [
    "experts.h",
    "grouped_gemm.h",
]

cuda_library(
    name = "sm90",
    srcs = glob(
        [
            "*.cc",
            "*.cu",
            "*.cuh",
            "*.h",
        ],
        exclude = _PUBLIC_HEADERS + ["schedule.h"],
    ),
    hdrs = _PUBLIC_HEADERS,
    archs = ["sm_90a"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        ":schedule",
        "//cc/base",
        "//cuda/common",
        "//third_party:cutlass",
    ],
)
