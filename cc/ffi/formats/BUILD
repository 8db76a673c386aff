load("//tools:cc.bzl", "cc_library")

package(default_visibility = ["//cc:__subpackages__"])

cc_library(
    name = "formats",
    srcs = ["fp8_cuda.cc"],
    deps = [
        "//cc/base",
        "//cc/ffi:support",
        "//cuda/formats",
        "//third_party:cudart",
    ],
    alwayslink = True,
)
