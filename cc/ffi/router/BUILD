load("//cuda:defs.bzl", "if_cuda")
load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "decode",
    srcs = ["decode.cc"],
    hdrs = ["decode.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//cc/ffi:support",
        "//cc/ffi/permute:decode",
    ],
)

cc_library(
    name = "router",
    srcs = ["cpu.cc"] + if_cuda(["cuda.cc"]),
    visibility = ["//cc:__pkg__"],
    deps = [
        ":decode",
        "//cc/cpu/router",
    ] + if_cuda(["//cuda/router"]),
    alwayslink = True,
)
