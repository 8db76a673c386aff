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
    ],
)

cc_library(
    name = "v2",
    hdrs = ["v2.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//cc/ffi:support",
        "//cuda/sm90",
        "//third_party:cudart",
    ],
)

cc_library(
    name = "gemm",
    srcs = ["cpu.cc"] + if_cuda(["cuda.cc"]),
    visibility = ["//cc:__pkg__"],
    deps = [
        ":decode",
        "//cc/cpu/gemm",
    ] + if_cuda([
        ":v2",
        "//cuda/common:loading",
        "//cuda/gemm/portable",
        "//cuda/gemm/v1",
        "//third_party:cudart",
    ]),
    alwayslink = True,
)
