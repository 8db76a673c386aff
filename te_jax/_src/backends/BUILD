load("//te_jax:defs.bzl", "python_layer")

python_layer(
    name = "backends",
    visibility = ["//te_jax/_src/primitives:__pkg__"],
    deps = ["//te_jax/_src/base"],
)
