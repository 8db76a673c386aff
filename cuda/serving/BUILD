load("//cuda:defs.bzl", "cuda_library")

cuda_library(
    name = "serving",
    srcs = glob(
        [
            "*.cc",
            "*.cu",
            "*.cuh",
            "*.h",
        ],
        exclude = ["serving.h"],
    ),
    hdrs = ["serving.h"],
    archs = ["sm_90a"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//cc/base/serving",
        "//cuda/common",
        "//cuda/router:warp_team",
        "//cuda/sm90:instructions",
        "//third_party:cutlass",
    ],
)
