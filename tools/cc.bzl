"""cc_library and cc_test with the flags that this code needs under any toolchain."""

load("@rules_cc//cc:defs.bzl", _cc_library = "cc_library", _cc_test = "cc_test")

# A parent workspace may default to an older standard, or to a build without optimisation in which
# the CPU kernels would be many times slower.
_COPTS = ["-std=c++17", "-fvisibility=hidden"] + select({
    Label("//tools:debug"): [],
    "//conditions:default": ["-O2", "-DNDEBUG"],
})

def cc_library(name, copts = [], **kwargs):
    _cc_library(name = name, copts = _COPTS + copts, linkstatic = True, **kwargs)

def cc_test(name, deps = [], copts = [], size = "small", **kwargs):
    """A googletest binary; main() is supplied."""
    _cc_test(
        name = name,
        size = size,
        copts = _COPTS + copts,
        deps = deps + [Label("//third_party:googletest")],
        **kwargs
    )
