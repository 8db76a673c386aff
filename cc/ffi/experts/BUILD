load("//tools:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "decode",
    srcs = ["decode.cc"],
    hdrs = ["decode.h"],
    visibility = ["//cc/ffi/serving:__pkg__"],
    deps = [
        "//cc/base",
        "//cc/ffi:support",
        "//cc/ffi/gemm:decode",
    ],
)

cc_library(
    name = "experts",
    srcs = ["cuda.cc"],
    visibility = ["//cc:__pkg__"],
    deps = [
        ":decode",
        "//cc/ffi/gemm:v2",
    ],
    alwayslink = True,
)

cc_test(
    name = "decode_test",
    srcs = ["decode_test.cc"],
    deps = [":decode"],
)
