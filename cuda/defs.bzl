"""Rules for CUDA code. nvcc makes the objects, and an ordinary cc_library links them."""

load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load("//tools:cc.bzl", "cc_library")

# A `target_compatible_with` value: `--config=cpu` skips the target and all that depend on it.
NEEDS_CUDA = select({
    Label("//cuda:enabled"): [],
    "//conditions:default": [Label("@platforms//:incompatible")],
})

# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for any later GPU.
PORTABLE_ARCHS = ["sm_80", "sm_90", "compute_80"]

_CC_TOOLCHAIN = "@bazel_tools//tools/cpp:toolchain_type"

_NVCC_FLAGS = [
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "--compiler-options=-fPIC,-fvisibility=hidden",
    "--objdir-as-tempdir",  # Otherwise the objects hold the names of temporary files.
]

def if_cuda(values):
    """Returns a select() of `values` in a build with CUDA, and of nothing in one without."""
    return select({Label("//cuda:enabled"): values, "//conditions:default": []})

def _gencode(arch):
    return "--generate-code=arch=compute_%s,code=%s" % (arch.split("_")[1], arch)

def _cuda_objects_impl(ctx):
    host = ctx.toolchains[_CC_TOOLCHAIN].cc
    headers = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    flags = ctx.actions.args()
    flags.add_all(_NVCC_FLAGS + ctx.attr.copts)
    flags.add("--compiler-bindir", host.compiler_executable)
    flags.add_all(ctx.attr.archs, map_each = _gencode)
    flags.add_all(headers.defines, format_each = "-D%s")
    flags.add("-I", ctx.label.workspace_root or ".")
    flags.add_all(headers.includes, before_each = "-I")
    flags.add_all(headers.system_includes, before_each = "-isystem")

    inputs = depset(
        ctx.files.hdrs + ctx.files._nvcc_files,
        transitive = [headers.headers, host.all_files],
    )
    objects = []
    for source in ctx.files.srcs:
        output = ctx.actions.declare_file("_objs/%s/%s.pic.o" % (ctx.label.name, source.basename))
        files = ["-c", source.path, "-o", output.path, "--frandom-seed=" + output.short_path]
        ctx.actions.run(
            arguments = [flags] + files,
            env = {"PATH": "/usr/bin:/bin"},
            executable = ctx.file._nvcc,
            inputs = depset([source], transitive = [inputs]),
            mnemonic = "Nvcc",
            outputs = [output],
            progress_message = "Compiling %s with nvcc" % source.short_path,
            toolchain = _CC_TOOLCHAIN,
        )
        objects.append(output)
    return [DefaultInfo(files = depset(objects))]

_cuda_objects = rule(
    _cuda_objects_impl,
    attrs = {
        "archs": attr.string_list(),
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "hdrs": attr.label_list(allow_files = True),
        "srcs": attr.label_list(allow_files = [".cu"]),
        "_nvcc": attr.label(default = "@te_jax_cuda//:nvcc", allow_single_file = True),
        "_nvcc_files": attr.label(default = "@te_jax_cuda//:nvcc_files"),
    },
    toolchains = [_CC_TOOLCHAIN],
)

def cuda_library(name, srcs = [], hdrs = [], deps = [], archs = PORTABLE_ARCHS, copts = [], **kwargs):
    """A cc_library whose .cu sources nvcc compiles.

    Args:
      name: The library's name. `NAME_objects` is what nvcc made of it.
      srcs: .cu files for nvcc, .cc files for the host compiler, and private headers.
      hdrs: Public headers.
      deps: cc_library and cuda_library targets. The CUDA runtime is implied.
      archs: What to generate: "sm_90a" is machine code and "compute_80" is PTX.
      copts: More flags for nvcc.
      **kwargs: Passed to the cc_library.
    """
    deps = deps + [Label("//third_party:cudart")]
    kernels = [source for source in srcs if source.endswith(".cu")]
    host_sources = [source for source in srcs if source.endswith(".cc")]
    private_headers = [source for source in srcs if source not in kernels + host_sources]
    if kernels:
        _cuda_objects(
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
