load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "common",
    srcs = ["device.cc"],
    hdrs = glob(
        [
            "*.cuh",
            "*.h",
        ],
        allow_empty = True,
    ),
    copts = ["-std=c++17"],
    visibility = [
        "//cc/ffi:__subpackages__",
        "//cuda:__subpackages__",
    ],
    deps = [
        "//cc/base",
        "@te_jax_cuda//:cudart",
    ],
)
