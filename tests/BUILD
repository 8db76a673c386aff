load("@rules_python//python:defs.bzl", "py_library", "py_test")
load(":defs.bzl", "pytest_tests")

package(
    default_testonly = True,
    default_visibility = ["//:__subpackages__"],
)

exports_files(["run_pytest.py"])

# What every pytest target has.
py_library(
    name = "harness",
    srcs = ["conftest.py"],
    data = ["//:pyproject.toml"],
    deps = [
        "//te_jax",
        "//tests/support",
        "//third_party/pypi:pytest",
    ],
)

pytest_tests(
    name = "docs_test",
    srcs = ["docs_test.py"],
    data = ["//:manual"],
    deps = [
        "//te_jax:compat",
        "//te_jax:flax",
        "//te_jax:hf",
        "//third_party/pypi:optax",
    ],
)

py_test(
    name = "multi_process_ep",
    srcs = ["multi_process_ep.py"],
    tags = ["cpu:2"],
    deps = [
        "//te_jax",
        "//tests/ep:support",
        "//tests/hf:support",
        "//tests/support",
    ],
)
