load("//te_jax:defs.bzl", "python_layer")

python_layer(
    name = "ops",
    visibility = ["//te_jax:__pkg__"],
    deps = ["//te_jax/_src/primitives"],
)
