load("//te_jax:defs.bzl", "python_layer")

python_layer(
    name = "base",
    data = ["//te_jax:_native.so"],
    visibility = ["//te_jax/_src/backends:__pkg__"],
    deps = ["//third_party:jax"],
)
