load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "ep",
    srcs = ["ep.cc"],
    hdrs = ["ep.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = ["//cc/base"],
)
