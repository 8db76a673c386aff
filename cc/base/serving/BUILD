load("//tools:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "serving",
    hdrs = glob(["*.h"]),
    visibility = [
        "//cc:__subpackages__",
        "//cuda:__subpackages__",
    ],
    deps = ["//cc/base"],
)

cc_test(
    name = "arithmetic_test",
    srcs = ["arithmetic_test.cc"],
    deps = [":serving"],
)
