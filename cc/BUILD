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
        "//cc/ffi:grouped_gemm_cpu",
        "//cc/ffi:support",
        "//cc/ffi/ep",
        "//cc/ffi/routing",
        "//third_party:pybind11",
    ] + if_cuda([
        "//cc/ffi:grouped_gemm_cuda",
        "//cc/ffi:quantize_cuda",
        "//cc/ffi/sm90",
    ]),
    alwayslink = True,
)
