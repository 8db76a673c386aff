load("@rules_python//python:defs.bzl", "py_test")

py_test(
    name = "embedding_test",
    srcs = ["embedding_test.py"],
    deps = [
        "@python//:jax",
        "@te_jax//te_jax",
    ],
)
