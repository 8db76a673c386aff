load("//cuda:defs.bzl", "if_cuda")
load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "ep",
    srcs = [
        "buffers.cc",
        "buffers.h",
        "cpu.cc",
    ] + if_cuda(["cuda.cc"]),
    visibility = ["//cc:__pkg__"],
    deps = [
        "//cc/base",
        "//cc/cpu/ep",
        "//cc/cpu/routing",
        "//cc/ffi/routing:buffers",
    ] + if_cuda([
        "//cuda/ep",
        "//cuda/routing",
    ]),
    alwayslink = True,
)
