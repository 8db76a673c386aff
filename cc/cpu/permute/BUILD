load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "routing",
    srcs = [
        "routing.cc",
        "rows.cc",
    ],
    hdrs = ["routing.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//third_party:eigen",
    ],
)
