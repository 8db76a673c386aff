"""Local copies of the modules that Bazel itself depends on, so that no registry is needed.

`platforms` is the real module, which the Bazel 7 binary carries. The rest are stand-ins, or empty.
"""

import zipfile
from pathlib import Path

import stand_in_rules

_PLATFORMS_MODULE = """module(name = "platforms")
bazel_dep(name = "rules_license")
use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")
"""

# Files of rules_cc that Bazel 7 carries, and where.
_BUILT_IN_FILES = {
    "rules_cc/cc/action_names.bzl": "tools/build_defs/cc/action_names.bzl",
    "rules_cc/cc/cc_toolchain_config_lib.bzl": "tools/cpp/cc_toolchain_config_lib.bzl",
}

_MODULES = [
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
_MODULES_OF_ONE_BAZEL = {7: ["apple_support"], 8: ["bazel_features", "rules_shell"]}
_WORKSPACE_REPOSITORIES = ["bazel_skylib", "rules_cc", "rules_license", "rules_python"]

# What later Bazels remove or forbid, as far as Bazel 8 can follow them.
# It cannot do without its C++ rules and globals, but buildifier reports a use of those.
_LATER_BAZELS = [
    "common --incompatible_autoload_externally=",
    "common --incompatible_check_testonly_for_output_files",
    "common --incompatible_check_visibility_for_toolchains",
    "common --incompatible_config_setting_private_default_visibility",
    "common --incompatible_disable_autoloads_in_main_repo",
    "common --incompatible_disable_native_repo_rules",
    "common --incompatible_disable_starlark_host_transitions",
    "common --incompatible_disable_target_default_provider_fields",
    "common --incompatible_disable_target_provider_fields",
    "common --incompatible_filegroup_runfiles_for_data",
    "common --incompatible_no_implicit_file_export",
    "common --incompatible_resolve_select_keys_eagerly",
    "common --incompatible_stop_exporting_build_file_path",
]


def write(folder: Path, bazel7: Path, major_version: int) -> None:
    """Fills `folder` with the modules for one Bazel, and with a `bazelrc` that selects them."""
    files = {}
    with zipfile.ZipFile(bazel7) as binary:
        binary.extractall(folder, [n for n in binary.namelist() if n.startswith("platforms/")])
        for name, source in _BUILT_IN_FILES.items():
            files[name] = binary.read(f"embedded_tools/{source}").decode()

    modules = _MODULES + _MODULES_OF_ONE_BAZEL[major_version]
    for name in modules + _WORKSPACE_REPOSITORIES:
        files[f"{name}/MODULE.bazel"] = f'module(name = "{name}")\n'
        files[f"{name}/WORKSPACE"] = ""
    files["platforms/MODULE.bazel"] = _PLATFORMS_MODULE
    for name, text in (files | stand_in_rules.FILES[major_version]).items():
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
        *(f"common --override_module={name}={folder}/{name}" for name in modules),
        *(
            f"common:workspace --override_repository={name}={folder}/{name}"
            for name in _WORKSPACE_REPOSITORIES
        ),
    ]
    if major_version == 8:
        lines += _LATER_BAZELS
    (folder / "bazelrc").write_text("".join(f"{line}\n" for line in lines))
