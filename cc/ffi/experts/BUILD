load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "experts",
    srcs = ["experts_cuda.cc"],
    visibility = ["//cc:__pkg__"],
    deps = [
        "//cc/base",
        "//cc/ffi:support",
        "//cuda/sm90",
        "//third_party:cudart",
    ],
    alwayslink = True,
)
