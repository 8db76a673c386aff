load("@rules_python//python:defs.bzl", "py_binary", "py_library")
load("//tests:defs.bzl", "pytest_tests")

package(default_testonly = True)

py_library(
    name = "cases",
    srcs = ["cases.py"],
    deps = [
        "//te_jax:compat",
        "//te_jax:flax",
        "//third_party/pypi:orbax_checkpoint",
    ],
)

py_binary(
    name = "make_fixtures",
    srcs = ["make_fixtures.py"],
    deps = [":cases"],
)

pytest_tests(
    name = "stored",
    srcs = glob(["*_test.py"]),
    all_versions = glob(["*_test.py"]),
    data = glob(["format_*/**"]),
    deps = [
        ":cases",
        "//third_party/pypi:flatbuffers",
        "//third_party/pypi:optax",
    ],
)
