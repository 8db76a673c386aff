load("//tests:defs.bzl", "pytest_tests")

pytest_tests(
    name = "compat",
    srcs = glob(["compat_*_test.py"]),
    all_versions = ["compat_ep_test.py"],
    deps = ["//te_jax:compat"],
)

pytest_tests(
    name = "flax",
    srcs = ["flax_test.py"],
    deps = [
        "//te_jax:flax",
        "//third_party/pypi:optax",
        "//third_party/pypi:orbax_checkpoint",
    ],
)

pytest_tests(
    name = "hf",
    srcs = ["hf_test.py"],
    data = glob(["checkpoints/**"]),
    deps = ["//te_jax:hf"],
)

pytest_tests(
    name = "examples",
    srcs = [
        "generate_test.py",
        "train_moe_test.py",
    ],
    data = glob(["checkpoints/granite_whole/**"]),
    deps = [
        "//examples:generate",
        "//examples:train_moe",
    ],
)
