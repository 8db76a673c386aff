load("@rules_cc//cc:defs.bzl", "cc_binary")
load("@rules_python//python:defs.bzl", "py_library")

FLAX_SOURCES = [
    "_src/layer/flax_*.py",
    "linen.py",
    "nnx.py",
]

py_library(
    name = "te_jax",
    srcs = glob(
        [
            "*.py",
            "_src/**/*.py",
        ],
        exclude = FLAX_SOURCES,
    ),
    data = [
        "py.typed",
        ":_native.so",
    ],
    imports = [".."],
    visibility = ["//visibility:public"],
    deps = ["//third_party:jax"],
)

# te_jax.compat. Its `flax` module also needs //third_party:flax.
py_library(
    name = "compat",
    srcs = glob(["compat/**/*.py"]),
    visibility = ["//visibility:public"],
    deps = [":te_jax"],
)

# te_jax.linen and te_jax.nnx
py_library(
    name = "flax",
    srcs = glob(FLAX_SOURCES),
    visibility = ["//visibility:public"],
    deps = [
        ":te_jax",
        "//third_party:flax",
    ],
)

# te_jax.hf
py_library(
    name = "hf",
    srcs = glob(["hf/**/*.py"]),
    visibility = ["//visibility:public"],
    deps = [
        ":te_jax",
        "//third_party:hf",
    ],
)

cc_binary(
    name = "_native.so",
    additional_linker_inputs = ["exports.lds"],
    linkopts = ["-Wl,--version-script=$(location exports.lds)"],
    linkshared = True,
    deps = ["//cc:module"],
)

filegroup(
    name = "wheel_files",
    srcs = glob(["**/*.py"]) + [
        "py.typed",
        ":_native.so",
    ],
    visibility = ["//:__pkg__"],
)
