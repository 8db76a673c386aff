load("//cuda:defs.bzl", "cuda_library")
load("//tools:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "schedule",
    hdrs = ["schedule.h"],
    deps = ["//cc/base"],
)

cc_test(
    name = "schedule_test",
    srcs = ["schedule_test.cc"],
    deps = [":schedule"],
)

_PUBLIC_HEADERS = [
    "experts.h",
    "fp8.h",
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
        exclude = _PUBLIC_HEADERS + [
            "schedule.h",
            "schedule_test.cc",
        ],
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
