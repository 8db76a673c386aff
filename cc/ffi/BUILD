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
        "parallel_for.h",
        "registry.h",
    ],
    deps = [
        "//cc/base",
        "//third_party:xla_ffi",
    ],
)

cc_library(
    name = "grouped_gemm_buffers",
    srcs = ["grouped_gemm_buffers.cc"],
    hdrs = ["grouped_gemm_buffers.h"],
    deps = [
        ":support",
        "//cc/base",
    ],
)

cc_library(
    name = "grouped_gemm_cpu",
    srcs = ["grouped_gemm_cpu.cc"],
    deps = [
        ":grouped_gemm_buffers",
        ":support",
        "//cc/cpu:grouped_gemm",
    ],
    alwayslink = True,
)

cc_library(
    name = "grouped_gemm_cuda",
    srcs = ["grouped_gemm_cuda.cc"],
    deps = [
        ":grouped_gemm_buffers",
        ":support",
        "//cc/base",
        "//cuda/portable",
        "//cuda/sm90",
        "//cuda/v1",
        "//third_party:cudart",
    ],
    alwayslink = True,
)

cc_library(
    name = "quantize_cuda",
    srcs = ["quantize_cuda.cc"],
    deps = [
        ":support",
        "//cc/base",
        "//cuda/fp8",
        "//third_party:cudart",
    ],
    alwayslink = True,
)
