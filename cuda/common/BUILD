load("//tools:cc.bzl", "cc_library")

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
    visibility = [
        "//cc/ffi:__subpackages__",
        "//cuda:__subpackages__",
    ],
    deps = [
        "//cc/base",
        "//third_party:cudart",
    ],
)
