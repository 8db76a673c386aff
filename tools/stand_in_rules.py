"""The text of bazelw's stand-ins for rules_cc, rules_python and the rules that Bazel itself loads.

Bazel 7 has the C++ and Python rules built in, so the stand-ins only forward to them. Bazel 8 has
no Python rules, so there they can be analysed but not built.
"""


def _forward(*rules: str) -> str:
    return "".join(f"def {rule}(**kwargs):\n    native.{rule}(**kwargs)\n" for rule in rules)


def _export(symbol: str) -> str:
    """A .bzl file cannot name a built-in while it defines that name, so this takes two files."""
    return f'load("//cc:built_in.bzl", "built_in")\n{symbol} = built_in.{symbol}\n'


_RUNTIME_PAIR = """
def _pair_impl(ctx):
    runtime = ctx.attr.py3_runtime[PyRuntimeInfo]
    return [platform_common.ToolchainInfo(py2_runtime = None, py3_runtime = runtime)]

py_runtime_pair = rule(_pair_impl, attrs = {"py3_runtime": attr.label()})
"""

_ANALYSIS_ONLY_PYTHON = """
def _impl(ctx):
    program = ctx.actions.declare_file(ctx.label.name + ".stand_in")
    ctx.actions.run_shell(outputs = [program], command = "echo 'Build this with Bazel 7.'; exit 1")
    return [DefaultInfo(executable = program), platform_common.ToolchainInfo()]

_LISTS = {name: attr.label_list(allow_files = True) for name in ["data", "deps", "files", "srcs"]}
_LABELS = {name: attr.label(allow_files = True) for name in ["interpreter", "main", "py3_runtime"]}
_KEPT = ["name", "tags", "target_compatible_with", "testonly", "visibility"]

_PYTHON = ["@bazel_tools//tools/python:toolchain_type"]
_library = rule(_impl, attrs = _LISTS | _LABELS)
_program = rule(_impl, attrs = _LISTS | _LABELS, executable = True, toolchains = _PYTHON)
_program_test = rule(_impl, attrs = _LISTS | _LABELS, test = True, toolchains = _PYTHON)

def _keeping_dependencies(declare):
    kept = _KEPT + _LISTS.keys() + _LABELS.keys()
    return lambda **kwargs: declare(**{key: kwargs[key] for key in kwargs if key in kept})

py_binary = _keeping_dependencies(_program)
py_library = _keeping_dependencies(_library)
py_runtime = py_library
py_runtime_pair = py_library
py_test = _keeping_dependencies(_program_test)
"""

_FOR_EVERY_BAZEL = {
    "bazel_skylib/bzl_library.bzl": "def bzl_library(**kwargs):\n    pass\n",
    "rules_cc/cc/built_in.bzl": "built_in = struct(CcInfo = CcInfo, cc_common = cc_common)\n",
    "rules_cc/cc/common/cc_common.bzl": _export("cc_common"),
    "rules_cc/cc/common/cc_info.bzl": _export("CcInfo"),
    "rules_cc/cc/defs.bzl": _forward(
        "cc_binary", "cc_import", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"
    ),
    "rules_license/rules/license.bzl": """def license(name, **kwargs):
    native.filegroup(name = name, applicable_licenses = [])
""",
    "rules_python/python/config_settings/BUILD": """load(":flag.bzl", "flag")
flag(name = "exec_tools_toolchain", build_setting_default = "")
""",
    "rules_python/python/config_settings/flag.bzl": (
        "flag = rule(lambda ctx: [], build_setting = config.string(flag = True))"
    ),
    "rules_python/python/repositories.bzl": "def py_repositories():\n    pass\n",
}

_FOR_BAZEL_7 = {
    "rules_python/python/defs.bzl": _forward("py_binary", "py_library", "py_runtime", "py_test")
    + _RUNTIME_PAIR,
}

_FOR_BAZEL_8 = {
    "rules_cc/cc/BUILD": """package(default_visibility = ["//visibility:public"])
cc_toolchain_alias(name = "current_cc_toolchain")
""",
    "rules_cc/cc/private/toolchain/BUILD": (
        'exports_files(["grep-includes", "interface_library_builder", "link_dynamic_library"])'
    ),
    "rules_python/python/defs.bzl": _ANALYSIS_ONLY_PYTHON,
    "rules_shell/shell/sh_binary.bzl": """def sh_binary(name, srcs, **kwargs):
    native.filegroup(name = name, srcs = srcs)
""",
}

# By Bazel's major version, and then by path, which starts with the module's name.
FILES = {7: _FOR_EVERY_BAZEL | _FOR_BAZEL_7, 8: _FOR_EVERY_BAZEL | _FOR_BAZEL_8}
