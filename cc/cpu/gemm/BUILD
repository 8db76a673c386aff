load("//tools:cc.bzl", "cc_library", "cc_test")

_AVX2 = [
    "-mavx2",
    "-mf16c",
    "-mfma",
]

# instruction_sets.h chooses among these at run time.
_INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": _AVX2,
    "avx512": _AVX2 + [
        "-mavx512bw",
        "-mavx512dq",
        "-mavx512f",
        "-mavx512vl",
        # GCC 12 warns about its own intrinsics, under a name that clang does not know.
        "-Wno-unknown-warning-option",
        "-Wno-maybe-uninitialized",
        "-Wno-uninitialized",
    ],
}

[
    cc_library(
        name = "block_product_" + name,
        srcs = [
            "block_product.cc",
            "block_product.h",
        ],
        # Even in a debug build: any std:: function left out of line here could replace the
        # baseline's copy at link time.
        copts = flags + ["-O2"],
        local_defines = [
            "Eigen=Eigen_" + name,
            "NDEBUG",
            "TE_JAX_ISA=" + name,
        ],
        target_compatible_with = ["@platforms//cpu:x86_64"] if flags else [],
        deps = [
            "//cc/base",
            "//third_party:eigen",
        ],
    )
    for name, flags in _INSTRUCTION_SETS.items()
]

cc_library(
    name = "block_product",
    hdrs = [
        "block_product.h",
        "instruction_sets.h",
    ],
    deps = ["//cc/base"] + select({
        "//third_party:x86_64": [":block_product_" + name for name in _INSTRUCTION_SETS],
        "//conditions:default": [":block_product_baseline"],
    }),
)

cc_library(
    name = "gemm",
    srcs = ["grouped_gemm.cc"],
    hdrs = ["grouped_gemm.h"],
    visibility = ["//cc/ffi:__subpackages__"],
    deps = [
        ":block_product",
        "//cc/base",
    ],
)

cc_test(
    name = "block_product_test",
    srcs = ["block_product_test.cc"],
    deps = [
        ":block_product",
        "//third_party:eigen",
    ],
)
