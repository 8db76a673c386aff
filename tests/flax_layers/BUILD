load("@rules_python//python:defs.bzl", "py_library")
load("//tests:defs.bzl", "pytest_tests")

py_library(
    name = "layers",
    testonly = True,
    srcs = ["layers.py"],
    deps = ["//te_jax:flax"],
)

pytest_tests(
    name = "flax_layers",
    srcs = glob(["*_test.py"]),
    all_versions = ["replicas_test.py"],
    deps = [
        ":layers",
        "//third_party/pypi:optax",
        "//third_party/pypi:orbax_checkpoint",
    ],
)
