load("//third_party:pythons.bzl", "PYTHONS")
load("//tools:flags.bzl", "bool_flag", "enum_flag")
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
    notices = {
        "//third_party:NOTICE": "NOTICE",
        "@te_jax_eigen//:license": "eigen.txt",
        "@te_jax_gcc//:license": "gcc_runtime.txt",
        "@te_jax_pybind11//:license": "pybind11.txt",
        "@te_jax_xla_ffi//:license": "xla.txt",
    } | select({
        "//cuda:enabled": {
            "@te_jax_cuda//:cutlass_license": "cutlass.txt",
            "@te_jax_cuda//:license": "cuda.txt",
        },
        "//conditions:default": {},
    }),
    pyproject = "pyproject.toml",
    readme = "README.md",
    tag = select({
        "//third_party:" + python: "{0}-{0}-manylinux_2_28_x86_64".format(python.replace("py", "cp"))
        for python in PYTHONS
    }),
)

# Whether to compile the CUDA kernels.
bool_flag(
    name = "cuda",
    build_setting_default = True,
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
