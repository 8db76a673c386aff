"""Local copies of the modules that Bazel itself depends on, so that no registry is needed.

`platforms` is the real module, which the Bazel binary carries. Bazel 7 has the C++ and Python
rules built in, so rules_cc and rules_python only forward to them. The rest do nothing.
"""

import zipfile
from pathlib import Path


def _forward(*rules: str) -> str:
    return "".join(f"def {rule}(**kwargs):\n    native.{rule}(**kwargs)\n" for rule in rules)


def _export(symbol: str) -> str:
    """A .bzl file cannot name a built-in while it defines that name, so this takes two files."""
    return f'load("//cc:built_in.bzl", "built_in")\n{symbol} = built_in.{symbol}\n'


def _reload(file: str, *symbols: str) -> str:
    """Exports symbols of a file that is built into Bazel."""
    return "".join(
        f'load("@bazel_tools//{file}", _{symbol} = "{symbol}")\n' for symbol in symbols
    ) + "".join(f"{symbol} = _{symbol}\n" for symbol in symbols)


_RUNTIME_PAIR = """
def _pair_impl(ctx):
    runtime = ctx.attr.py3_runtime[PyRuntimeInfo]
    return [platform_common.ToolchainInfo(py2_runtime = None, py3_runtime = runtime)]

py_runtime_pair = rule(_pair_impl, attrs = {"py3_runtime": attr.label()})
"""

_FILES = {
    "bazel_skylib/bzl_library.bzl": "def bzl_library(**kwargs):\n    pass\n",
    "platforms/MODULE.bazel": """module(name = "platforms")
bazel_dep(name = "rules_license")
use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")
""",
    "rules_cc/cc/action_names.bzl": _reload("tools/build_defs/cc:action_names.bzl", "ACTION_NAMES"),
    "rules_cc/cc/cc_toolchain_config_lib.bzl": _reload(
        "tools/cpp:cc_toolchain_config_lib.bzl",
        *("env_entry", "env_set", "feature", "flag_group", "flag_set", "tool_path"),
    ),
    "rules_cc/cc/built_in.bzl": "built_in = struct(CcInfo = CcInfo, cc_common = cc_common)\n",
    "rules_cc/cc/common/cc_common.bzl": _export("cc_common"),
    "rules_cc/cc/common/cc_info.bzl": _export("CcInfo"),
    "rules_cc/cc/defs.bzl": _forward(
        "cc_binary", "cc_import", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"
    ),
    "rules_license/rules/license.bzl": """def license(name, **kwargs):
    native.filegroup(name = name, applicable_licenses = [])
""",
    "rules_python/python/defs.bzl": _forward("py_binary", "py_library", "py_runtime", "py_test")
    + _RUNTIME_PAIR,
}
_MODULES = [
    "apple_support",
    "buildozer",
    "platforms",
    "protobuf",
    "rules_cc",
    "rules_java",
    "rules_license",
    "rules_proto",
    "rules_python",
    "zlib",
]
_WORKSPACE_REPOSITORIES = ["bazel_skylib", "rules_cc", "rules_license", "rules_python"]


def write(folder: Path, bazel: Path) -> None:
    """Fills `folder` with the modules, and with a `bazelrc` that selects them."""
    with zipfile.ZipFile(bazel) as binary:
        binary.extractall(folder, [n for n in binary.namelist() if n.startswith("platforms/")])

    files = {}
    for name in _MODULES + _WORKSPACE_REPOSITORIES:
        files[f"{name}/MODULE.bazel"] = f'module(name = "{name}")\n'
        files[f"{name}/WORKSPACE"] = ""
    for name, text in {**files, **_FILES}.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.with_name("BUILD").touch()

    (folder / "empty_registry").mkdir()
    (folder / "downloader.cfg").write_text("block *\n")
    lines = [
        f"common --registry={(folder / 'empty_registry').as_uri()}",
        f"common --experimental_downloader_config={folder}/downloader.cfg",
        "common --check_direct_dependencies=off",
        *(f"common --override_module={name}={folder}/{name}" for name in _MODULES),
        *(
            f"common:workspace --override_repository={name}={folder}/{name}"
            for name in _WORKSPACE_REPOSITORIES
        ),
    ]
    (folder / "bazelrc").write_text("".join(f"{line}\n" for line in lines))
