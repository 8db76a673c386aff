load("//cuda:defs.bzl", "if_cuda")
load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "module",
    srcs = ["module.cc"],
    local_defines = select({
        "//cuda:enabled": ["TE_JAX_WITH_CUDA=true"],
        "//conditions:default": ["TE_JAX_WITH_CUDA=false"],
    }),
    visibility = ["//te_jax:__pkg__"],
    deps = [
        "//cc/base",
        "//cc/ffi:stages",
        "//cc/ffi:support",
        "//cc/ffi/ep",
        "//cc/ffi/gemm",
        "//cc/ffi/permute",
        "//cc/ffi/router",
        "//third_party:pybind11",
    ] + if_cuda([
        "//cc/ffi/experts",
        "//cc/ffi/formats",
        "//cc/ffi/serving",
        "//cuda/common:loading",
        "//cuda/gemm/v1",
        "//third_party:cudart",
    ]),
    alwayslink = True,
)
