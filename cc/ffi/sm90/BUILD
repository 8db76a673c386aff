load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "sm90",
    srcs = [
        "experts_cuda.cc",
        "fp8_cuda.cc",
        "support.h",
    ],
    visibility = ["//cc:__pkg__"],
    deps = [
        "//cc/base",
        "//cc/ffi:grouped_gemm_buffers",
        "//cc/ffi:support",
        "//cuda/sm90",
        "//third_party:cudart",
    ],
    alwayslink = True,
)
