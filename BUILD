load("//third_party:pythons.bzl", "PYTHONS")
load("//tools:flags.bzl", "bool_flag", "enum_flag")

package(default_visibility = ["//:__subpackages__"])

exports_files(["pyproject.toml"])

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
