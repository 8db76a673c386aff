"""The rule that runs nvcc, with the C++ toolchain's compiler as its host compiler."""

load("@rules_cc//cc:action_names.bzl", "ACTION_NAMES")
load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load(":flags.bzl", "FlagInfo")

_CC_TOOLCHAIN = "@bazel_tools//tools/cpp:toolchain_type"

_NVCC_FLAGS = [
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "--compiler-options=-fPIC,-fvisibility=hidden",
    "--objdir-as-tempdir",  # Otherwise the objects hold the names of temporary files.
]

# Each needs files that only Bazel's own compile action makes or reads.
_UNSUPPORTED_FEATURES = ["layering_check", "module_maps", "thin_lto", "use_module_maps"]

def _quote(word):
    return "'%s'" % word.replace("'", "'\\''")

def _write_script(ctx, name, exports, command):
    """Returns a script that runs `command` on its arguments. The shell expands `exports`."""
    lines = ["#!/bin/sh"] + ["export %s=%s" % export for export in exports.items()]
    lines.append('exec %s "$@"\n' % " ".join([_quote(word) for word in command]))
    script = ctx.actions.declare_file("_objs/%s/%s" % (ctx.label.name, name))
    ctx.actions.write(script, "\n".join(lines), is_executable = True)
    return script

def _write_host_compiler(ctx, toolchain):
    """Returns a script that runs the compiler with the flags and environment that Bazel gives it.

    nvcc cannot pass those on: it splits flags at commas, and probes the compiler without them.
    """
    features = cc_common.configure_features(
        ctx = ctx,
        cc_toolchain = toolchain,
        requested_features = ctx.features,
        unsupported_features = ctx.disabled_features + _UNSUPPORTED_FEATURES,
    )
    action = {"action_name": ACTION_NAMES.cpp_compile, "feature_configuration": features}
    variables = cc_common.create_compile_variables(
        cc_toolchain = toolchain,
        feature_configuration = features,
        use_pic = True,
        user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts,
    )
    environment = cc_common.get_environment_variables(variables = variables, **action)
    command = [cc_common.get_tool_for_action(**action)]
    command += cc_common.get_memory_inefficient_command_line(variables = variables, **action)
    exports = {name: _quote(value) for name, value in environment.items()}
    return _write_script(ctx, "host_compiler", exports, command)

def _write_nvcc(ctx):
    """Returns a script that tells nvcc where its parts are, which each way of packaging it moves."""
    files = {file.basename: file for file in ctx.files._nvcc}
    for name in ["nvcc", "cicc", "libdevice.10.bc", "cudafe++", "fatbinary", "ptxas"]:
        if name not in files:
            fail("--%s names %s, which lacks %s" % (Label("//third_party:nvcc"), ctx.attr._nvcc.label, name))
    exports = {
        "CICC_PATH": _quote(files["cicc"].dirname),
        "PATH": _quote(files["ptxas"].dirname) + ':"$PATH"',
    }
    libdevice = "--libdevice-directory=" + files["libdevice.10.bc"].dirname
    return _write_script(ctx, "nvcc", exports, [files["nvcc"].path, "--dont-use-profile", libdevice])

def _gencode(arch):
    kind, _, capability = arch.partition("_")
    if kind not in ("sm", "compute") or not capability.rstrip("af").isdigit():
        fail("A GPU architecture looks like sm_90 or compute_80, not %r" % arch)
    return "--generate-code=arch=compute_%s,code=%s" % (capability, arch)

def _archs(ctx):
    # Code for an architecture such as sm_90a runs on no other, and the library links it regardless.
    is_portable = all([arch[-1].isdigit() for arch in ctx.attr.archs])
    return is_portable and ctx.attr._chosen_archs[FlagInfo].value or ctx.attr.archs

def _cuda_objects_impl(ctx):
    toolchain = ctx.toolchains[_CC_TOOLCHAIN].cc
    host_compiler = _write_host_compiler(ctx, toolchain)
    nvcc = _write_nvcc(ctx)
    headers = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    flags = ctx.actions.args()
    flags.add_all(_NVCC_FLAGS + ctx.attr.copts + ctx.attr._chosen_copts[FlagInfo].value)
    flags.add("--compiler-bindir", host_compiler)
    flags.add_all([_gencode(arch) for arch in _archs(ctx)])
    flags.add_all(headers.defines, format_each = "-D%s")
    flags.add("-I", ctx.label.workspace_root or ".")
    flags.add_all(headers.includes, before_each = "-I")
    flags.add_all(headers.system_includes, before_each = "-isystem")
    flags.add_all(headers.external_includes, before_each = "-isystem")

    inputs = depset(
        ctx.files.hdrs + ctx.files._nvcc + [host_compiler],
        transitive = [headers.headers, toolchain.all_files],
    )
    objects = []
    for source in ctx.files.srcs:
        output = ctx.actions.declare_file("_objs/%s/%s.pic.o" % (ctx.label.name, source.basename))
        files = ["-c", source.path, "-o", output.path, "--frandom-seed=" + output.short_path]
        ctx.actions.run(
            arguments = [flags] + files,
            executable = nvcc,
            inputs = depset([source], transitive = [inputs]),
            mnemonic = "Nvcc",
            outputs = [output],
            progress_message = "Compiling %s/%s with nvcc" % (source.owner.package, source.owner.name),
            toolchain = _CC_TOOLCHAIN,
            use_default_shell_env = True,  # As in Bazel's own compile action.
        )
        objects.append(output)
    return [DefaultInfo(files = depset(objects)), OutputGroupInfo(compilation_outputs = objects)]

cuda_objects = rule(
    _cuda_objects_impl,
    attrs = {
        "archs": attr.string_list(),
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "hdrs": attr.label_list(allow_files = True),
        "srcs": attr.label_list(allow_files = [".cu"]),
        "_chosen_archs": attr.label(default = "//:cuda_archs"),
        "_chosen_copts": attr.label(default = "//:nvcc_copt"),
        # Not cfg = "exec", to which Bazel may not carry the settings that choose nvcc.
        "_nvcc": attr.label(default = "//third_party:nvcc"),
    },
    fragments = ["cpp"],
    toolchains = [_CC_TOOLCHAIN],
)
