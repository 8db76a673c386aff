load("//te_jax:defs.bzl", "python_layer")

python_layer(
    name = "primitives",
    visibility = ["//te_jax/_src/ops:__pkg__"],
    deps = ["//te_jax/_src/backends"],
)
