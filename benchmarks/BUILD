load("@rules_python//python:defs.bzl", "py_binary", "py_library")

package(default_visibility = ["//tests:__subpackages__"])

py_library(
    name = "timing",
    srcs = ["timing.py"],
    deps = ["//te_jax"],
)

py_library(
    name = "grouped_gemm_lib",
    srcs = glob(["gemm_*.py"]) + ["grouped_gemm.py"],
    deps = [
        ":timing",
        "//te_jax",
        "//third_party/pypi:matplotlib",
        "//third_party/pypi:tqdm",
    ],
)

py_binary(
    name = "grouped_gemm",
    srcs = ["grouped_gemm.py"],
    deps = [":grouped_gemm_lib"],
)
