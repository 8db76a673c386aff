load("@rules_cc//cc:defs.bzl", "cc_library")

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
    copts = ["-std=c++17"],
    deps = [
        "//cc/base",
        "@te_jax_xla_ffi//:ffi",
    ],
)
