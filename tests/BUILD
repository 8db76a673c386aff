load("@rules_python//python:defs.bzl", "py_library")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

exports_files(["run_pytest.py"])

# What every pytest target has.
py_library(
    name = "harness",
    srcs = glob(["conftest.py"]),
    data = ["//:pyproject.toml"],
    deps = [
        "//te_jax",
        "//tests/support",
        "//third_party/pypi:pytest",
    ],
)
