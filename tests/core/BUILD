load("@rules_python//python:defs.bzl", "py_binary", "py_library")
load("//tests:defs.bzl", "pytest_tests")

package(default_testonly = True)

py_library(
    name = "programs",
    srcs = ["programs.py"],
    deps = [
        "//te_jax",
        "//third_party/pypi:flatbuffers",
    ],
)

py_binary(
    name = "export_programs",
    srcs = ["programs.py"],
    env = {"JAX_PLATFORMS": "cpu"},
    main = "programs.py",
    deps = [":programs"],
)

pytest_tests(
    name = "core",
    srcs = glob(["*_test.py"]),
    all_versions = [
        "revision_test.py",
        "versions_test.py",
    ],
    data = glob(["exported/*"]),
    deps = [":programs"],
)
