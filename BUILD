load("//third_party:pythons.bzl", "PYTHONS")
load("//tools:flags.bzl", "bool_flag", "enum_flag", "list_flag", "repeatable_flag")
load("//tools:wheel.bzl", "wheel")

package(default_visibility = ["//:__subpackages__"])

exports_files(["pyproject.toml"])

filegroup(
    name = "manual",
    srcs = [
        "CHANGELOG.md",
        "README.md",
    ] + glob(["docs/*.md"]),
)

# Writes bazel-bin/dist/te_jax-*.whl, for the Python that `--//:python` names.
wheel(
    name = "wheel",
    srcs = ["//te_jax:wheel_files"],
    cuda_version = ":cuda_version",
    notices = {
        "//third_party:NOTICE": "NOTICE",
        "@te_jax_eigen//:license": "eigen.txt",
        "@te_jax_gcc//:license": "gcc_runtime.txt",
        "@te_jax_pybind11//:license": "pybind11.txt",
        "@te_jax_xla_ffi//:license": "xla.txt",
    } | select({
        "//cuda:enabled": {
            "//third_party:locked_cuda_license": "cuda.txt",
            "@te_jax_cutlass//:license": "cutlass.txt",
        },
        "//conditions:default": {},
    }),
    pyproject = "pyproject.toml",
    readme = "README.md",
    tag = select({
        "//third_party:" + python: "{0}-{0}-manylinux_2_28_".format(python.replace("py", "cp"))
        for python in PYTHONS
    }) + select({
        "//third_party:aarch64": "aarch64",
        "//third_party:x86_64": "x86_64",
    }),
)

# Whether to compile the CUDA kernels.
bool_flag(
    name = "cuda",
    build_setting_default = True,
    visibility = ["//visibility:public"],
)

# The locked CUDA toolkit.
enum_flag(
    name = "cuda_version",
    build_setting_default = "13",
    values = [
        "12",
        "13",
    ],
    visibility = ["//visibility:public"],
)

# The GPUs to compile for, as in sm_90,compute_90. Empty leaves each library its own list.
list_flag(
    name = "cuda_archs",
    build_setting_default = [],
    visibility = ["//visibility:public"],
)

# One more flag for nvcc.
repeatable_flag(
    name = "nvcc_copt",
    build_setting_default = [],
    visibility = ["//visibility:public"],
)

# Whether the locked JAX comes with its CUDA plugin.
bool_flag(
    name = "jax_cuda_plugin",
    build_setting_default = False,
    visibility = ["//visibility:public"],
)

# The locked Python, and so the locked JAX.
enum_flag(
    name = "python",
    build_setting_default = "py312",
    values = PYTHONS.keys(),
    visibility = ["//visibility:public"],
)
