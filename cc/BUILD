load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "module",
    srcs = ["module.cc"],
    copts = [
        "-std=c++17",
        "-fvisibility=hidden",
    ],
    local_defines = select({
        "//cuda:enabled": ["TE_JAX_WITH_CUDA=true"],
        "//conditions:default": ["TE_JAX_WITH_CUDA=false"],
    }),
    visibility = ["//te_jax:__pkg__"],
    deps = [
        "//cc/base",
        "//cc/ffi:support",
        "@te_jax_pypi//:pybind11",
    ],
    alwayslink = True,
)
