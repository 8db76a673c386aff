load("//tools:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "schedule",
    hdrs = ["schedule.h"],
    visibility = ["//cuda:__subpackages__"],
    deps = ["//cc/base"],
)

cc_test(
    name = "schedule_test",
    srcs = ["schedule_test.cc"],
    deps = [":schedule"],
)
