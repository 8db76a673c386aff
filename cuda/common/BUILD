load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "common",
    srcs = [
        "device.cc",
        "tensor_map.cc",
    ],
    hdrs = glob(
        [
            "*.cuh",
            "*.h",
        ],
        allow_empty = True,
        exclude = ["loading.h"],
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

cc_library(
    name = "loading",
    srcs = ["loading.cc"],
    hdrs = ["loading.h"],
    linkopts = ["-Wl,--wrap=__cudaRegisterFunction"],
    visibility = ["//cc:__subpackages__"],
    deps = [
        ":common",
        "//cc/base",
        "//third_party:cudart",
    ],
    alwayslink = True,
)
