load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "router",
    srcs = ["router.cc"],
    hdrs = ["router.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = ["//cc/base"],
)
