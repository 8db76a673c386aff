load("//cuda:defs.bzl", "if_cuda")
load("//tools:cc.bzl", "cc_library")

package(default_visibility = ["//cc:__subpackages__"])

# What every handler needs.
cc_library(
    name = "support",
    srcs = [
        "buffers.cc",
        "parallel_for.cc",
    ],
    hdrs = [
        "buffers.h",
        "handler.h",
        "parallel_for.h",
        "registry.h",
    ],
    deps = [
        "//cc/base",
        "//third_party:xla_ffi",
    ],
)

cc_library(
    name = "stages",
    srcs = ["stages.cc"] + if_cuda(["stages_cuda.cc"]),
    hdrs = ["stages.h"],
    deps = [
        ":support",
        "//third_party:xla_ffi",
    ] + if_cuda(["//cuda/common:loading"]),
)
