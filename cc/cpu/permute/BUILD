load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "permute",
    srcs = [
        "rows.cc",
        "sort.cc",
    ],
    hdrs = ["permute.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//third_party:eigen",
    ],
)
