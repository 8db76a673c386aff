#!/usr/bin/env python3
"""Solves third_party/requirements.toml afresh and rewrites the files in third_party/locks."""

import argparse
import asyncio
import subprocess
import tomllib
from typing import Any

import host
import locks


def solve_conda(spec: dict[str, Any], processor: str) -> list[str]:
    rattler = locks.import_rattler()
    present = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in [
            ("__glibc", f"2.{host.GLIBC_MINOR}"),
            ("__linux", "4.18"),
            ("__unix", "0"),
            *spec.get("without", {}).items(),
        ]
    ]
    records = asyncio.run(
        rattler.solve(
            [locks.CONDA_CHANNEL],
            spec["packages"],
            platforms=locks.CONDA_PLATFORMS[processor],
            virtual_packages=present,
        )
    )
    if not spec.get("dependencies", True):
        listed = {package.partition("=")[0] for package in spec["packages"]}
        records = [record for record in records if record.name.normalized in listed]
    return [f"{r.name.normalized} {r.version} {r.build} {r.sha256.hex()}" for r in records]


def solve_wheels(spec: dict[str, Any], processor: str, python: str, jax: str | None) -> list[str]:
    minor = host.PYTHON_MINOR if python == "host" else python.removeprefix("py3")
    solution = subprocess.check_output(
        [
            locks.install("tools.conda") / "bin/uv",
            *("pip", "compile", "-", "--quiet", "--format=pylock.toml", "--only-binary=:all:"),
            f"--python-version=3.{minor}",
            f"--python-platform={processor}-manylinux_2_{host.GLIBC_MINOR}",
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
        processor = locks.processor_of(name)
        if name in requirements["conda"]:
            write_lock(f"{name}.conda", solve_conda(requirements["conda"][name], processor))
            continue
        spec = requirements["pip"][name]
        for python in spec["pythons"]:
            jax = requirements["jax"].get(python)
            write_lock(f"{name}.{python}", solve_wheels(spec, processor, python, jax))


if __name__ == "__main__":
    main()
