load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "decode",
    srcs = ["decode.cc"],
    hdrs = ["decode.h"],
    deps = [
        "//cc/base",
        "//cc/base/serving",
        "//cc/ffi:support",
        "//cc/ffi/experts:decode",
        "//cc/ffi/gemm:decode",
    ],
)

cc_library(
    name = "serving",
    srcs = ["cuda.cc"],
    visibility = ["//cc:__pkg__"],
    deps = [
        ":decode",
        "//cc/ffi/router:decode",
        "//cuda/serving",
        "//cuda/sm90",
    ],
    alwayslink = True,
)
