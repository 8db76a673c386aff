"""Prints a BUILD file for a folder of installed wheels.

Each package gets a py_library with all that it requires, and `everything` holds every package.
Run this with the Python that the wheels are for, since requirements depend on its version.
"""

import json
import sys
from importlib import metadata, util
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def target_name(package: str) -> str:
    return canonicalize_name(package).replace("-", "_")


def runtime_files(package: metadata.Distribution) -> list[str]:
    """Every file costs each test a symlink, so leave out the package's own tests and headers."""
    paths = []
    for file in package.files or []:
        if file.parts[0] == ".." or "tests" in file.parts or file.suffix in (".h", ".pyi"):
            continue
        paths.append(str(file.locate()))
        if file.suffix == ".py" and Path(bytecode := util.cache_from_source(paths[-1])).exists():
            paths.append(bytecode)
    return sorted(paths)


def required_packages(name: str, installed: dict[str, metadata.Distribution]) -> list[str]:
    """Returns `name` and all that it requires. Packages may form cycles, which targets may not."""
    seen = set()
    pending = [(name, "")]
    while pending:
        package, extra = item = pending.pop()
        if item in seen or package not in installed:
            continue
        seen.add(item)
        for need in map(Requirement, installed[package].requires or []):
            if not need.marker or need.marker.evaluate({"extra": extra}):
                pending += [(target_name(need.name), option) for option in ("", *need.extras)]
    return sorted({package for package, _ in seen})


def main(folder: str) -> None:
    installed = {target_name(p.name): p for p in metadata.distributions(path=[folder])}
    print('load("@rules_python//python:defs.bzl", "py_library")')
    for name, package in sorted(installed.items()):
        files = json.dumps(runtime_files(package), ensure_ascii=False)
        print(f'filegroup(name = "{name}.files", srcs = {files})')

    libraries = {name: required_packages(name, installed) for name in installed}
    for name, packages in sorted({**libraries, "everything": sorted(installed)}.items()):
        data = json.dumps([f":{package}.files" for package in packages])
        print(
            f'py_library(name = "{name}", data = {data}, imports = ["{folder}"], '
            'visibility = ["//visibility:public"])'
        )


if __name__ == "__main__":
    main(sys.argv[1])
