load("//cuda:defs.bzl", "if_cuda")
load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "buffers",
    srcs = ["buffers.cc"],
    hdrs = [
        "buffers.h",
        "cpu_handler.h",
    ] + if_cuda(["cuda_handler.h"]),
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        "//cc/base",
        "//cc/ffi:support",
    ] + if_cuda(["//third_party:cudart"]),
)

cc_library(
    name = "routing",
    srcs = ["cpu.cc"] + if_cuda(["cuda.cc"]),
    visibility = ["//cc:__pkg__"],
    deps = [
        ":buffers",
        "//cc/cpu/routing",
    ] + if_cuda(["//cuda/routing"]),
    alwayslink = True,
)
