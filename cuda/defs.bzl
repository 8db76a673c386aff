"""Rules for CUDA code. nvcc makes the objects, and an ordinary cc_library links them."""

load("//tools:cc.bzl", "cc_library")
load("//tools:nvcc.bzl", "cuda_objects")

# A `target_compatible_with` value: `--config=cpu` skips the target and all that depend on it.
NEEDS_CUDA = select({
    Label("//cuda:enabled"): [],
    "//conditions:default": [Label("@platforms//:incompatible")],
})

# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for any later GPU.
PORTABLE_ARCHS = ["sm_80", "sm_90", "compute_80"]

def if_cuda(values):
    """Returns a select() of `values` in a build with CUDA, and of nothing in one without."""
    return select({Label("//cuda:enabled"): values, "//conditions:default": []})

def cuda_library(name, srcs = [], hdrs = [], deps = [], archs = PORTABLE_ARCHS, copts = [], **kwargs):
    """A cc_library whose .cu sources nvcc compiles.

    Args:
      name: The library's name. `NAME_objects` is what nvcc made of it.
      srcs: .cu files for nvcc, .cc files for the host compiler, and private headers.
      hdrs: Public headers.
      deps: cc_library and cuda_library targets. The CUDA runtime is implied.
      archs: What to generate: "sm_90a" is machine code and "compute_80" is PTX.
        `--//:cuda_archs` replaces a list that has no name with a suffix.
      copts: More flags for nvcc.
      **kwargs: Passed to the cc_library.
    """
    deps = deps + [Label("//third_party:cudart")]
    kernels = [source for source in srcs if source.endswith(".cu")]
    host_sources = [source for source in srcs if source.endswith(".cc")]
    private_headers = [source for source in srcs if source not in kernels + host_sources]
    if kernels:
        cuda_objects(
            name = name + "_objects",
            srcs = kernels,
            hdrs = hdrs + private_headers,
            archs = archs,
            copts = copts,
            target_compatible_with = NEEDS_CUDA,
            testonly = kwargs.get("testonly"),
            visibility = [Label("//cuda:__subpackages__")],
            deps = deps,
        )
    cc_library(
        name = name,
        srcs = host_sources + [header for header in private_headers if header.endswith(".h")] +
               ([name + "_objects"] if kernels else []),
        hdrs = hdrs,
        deps = deps,
        **kwargs
    )
