load("//tools:cc.bzl", "cc_library")

cc_library(
    name = "base",
    hdrs = glob(["*.h"]),
    visibility = [
        "//cc:__subpackages__",
        "//cuda:__subpackages__",
    ],
)
