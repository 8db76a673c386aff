#!/usr/bin/env python3
"""Solves third_party/requirements.toml afresh and rewrites the files in third_party/locks."""

import argparse
import asyncio
import subprocess
import tomllib
from typing import Any

import locks

_OLDEST_HOST_PYTHON = "3.11"


def solve_conda(spec: dict[str, Any]) -> list[str]:
    rattler = locks.import_rattler()
    machine = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in [
            ("__glibc", f"2.{locks.GLIBC_MINOR}"),
            ("__linux", "4.18"),
            ("__unix", "0"),
        ]
    ]
    records = asyncio.run(
        rattler.solve(
            [locks.CONDA_CHANNEL],
            spec["packages"],
            platforms=locks.CONDA_PLATFORMS,
            virtual_packages=machine,
        )
    )
    if not spec.get("dependencies", True):
        listed = {package.partition("=")[0] for package in spec["packages"]}
        records = [record for record in records if record.name.normalized in listed]
    return [f"{r.name.normalized} {r.version} {r.build} {r.sha256.hex()}" for r in records]


def solve_wheels(spec: dict[str, Any], python: str, jax: str | None) -> list[str]:
    version = _OLDEST_HOST_PYTHON if python == "host" else f"3.{python.removeprefix('py3')}"
    solution = subprocess.check_output(
        [
            locks.install("tools.conda") / "bin/uv",
            *("pip", "compile", "-", "--quiet", "--format=pylock.toml", "--only-binary=:all:"),
            f"--python-version={version}",
            f"--python-platform=x86_64-manylinux_2_{locks.GLIBC_MINOR}",
            *([] if spec.get("dependencies", True) else ["--no-deps"]),
        ],
        input="\n".join(spec["packages"]).format(jax=jax),
        text=True,
    )
    return [
        f"{package['name']}=={package['version']}"
        + "".join(f" --hash=sha256:{wheel['hashes']['sha256']}" for wheel in package["wheels"])
        for package in tomllib.loads(solution)["packages"]
    ]


def write_lock(name: str, lines: list[str]) -> None:
    (locks.LOCKS / f"{name}.lock").write_text("".join(f"{line}\n" for line in sorted(lines)))
    print(f"{name}.lock: {len(lines)} packages")


def main() -> None:
    requirements = tomllib.loads((locks.ROOT / "third_party/requirements.toml").read_text())
    known = [*requirements["conda"], *requirements["pip"]]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=known, help=f"any of {known}; default: all")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in known]:
        parser.error(f"requirements.toml has no {unknown}; it has {known}")

    for name in names:
        if name in requirements["conda"]:
            write_lock(f"{name}.conda", solve_conda(requirements["conda"][name]))
            continue
        spec = requirements["pip"][name]
        for python in spec["pythons"]:
            jax = requirements["jax"].get(python)
            write_lock(f"{name}.{python}", solve_wheels(spec, python, jax))


if __name__ == "__main__":
    main()
