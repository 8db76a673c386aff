load("//tools:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "base",
    hdrs = glob(["*.h"]),
    visibility = [
        "//cc:__subpackages__",
        "//cuda:__subpackages__",
    ],
)

cc_test(
    name = "activations_test",
    srcs = ["activations_test.cc"],
    deps = [":base"],
)

cc_test(
    name = "scores_test",
    srcs = ["scores_test.cc"],
    deps = [":base"],
)
