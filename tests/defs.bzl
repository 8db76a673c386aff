"""Runs pytest files as Bazel tests."""

load("@rules_python//python:defs.bzl", "py_test")

def pytest_tests(name, srcs, deps = [], data = [], all_versions = [], tags = [], **kwargs):
    """Makes a test of each file, named after it, and a suite of them all.

    Args:
      name: The suite's name. With the name of its only file, there is no suite.
      srcs: The pytest files.
      deps: What they import besides te_jax, pytest and tests.support.
      data: Files that they read, by their paths from the repository's root.
      all_versions: Those of `srcs` that CI runs on every JAX version, not only on the default.
      tags: Tags for every test.
      **kwargs: Passed to each py_test.
    """
    for source in all_versions:
        if source not in srcs:
            fail("all_versions names %s, which is not in srcs" % source)

    tests = [source.removesuffix(".py") for source in srcs]
    for test, source in zip(tests, srcs):
        py_test(
            name = test,
            srcs = [source, "//tests:run_pytest.py"],
            main = "//tests:run_pytest.py",
            args = ["$(rootpath %s)" % source],
            data = data,
            timeout = "long",  # Compiling is slow while two tests share two cores.
            tags = tags + (["all_versions"] if source in all_versions else []),
            deps = depset(deps + ["//tests:harness"]).to_list(),
            **kwargs
        )
    if tests != [name]:
        native.test_suite(name = name, tests = tests, tags = tags)
