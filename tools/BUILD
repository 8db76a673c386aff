load("@rules_python//python:defs.bzl", "py_binary")
load("//tests:defs.bzl", "pytest_tests")

py_binary(
    name = "make_wheel",
    srcs = ["make_wheel.py"],
    visibility = ["//:__pkg__"],
    deps = [
        "@te_jax_build//:pyproject_metadata",
        "@te_jax_build//:wheel",
    ],
)

config_setting(
    name = "debug",
    values = {"compilation_mode": "dbg"},
    visibility = ["//:__subpackages__"],
)

pytest_tests(
    name = "wheel_test",
    size = "small",
    srcs = ["wheel_test.py"],
    all_versions = ["wheel_test.py"],
    data = [
        "//:wheel",
        "//third_party:requirements.toml",
    ],
    deps = [
        "//te_jax:compat",
        "//te_jax:flax",
        "//te_jax:hf",
    ],
)

pytest_tests(
    name = "host_test",
    size = "small",
    srcs = ["host_test.py"],
    data = ["host.py"],
)
