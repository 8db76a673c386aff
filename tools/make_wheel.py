"""Packs files that Bazel built into a wheel, with pyproject.toml's metadata."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from pyproject_metadata import StandardMetadata

_FIXED_TIME = "315532800"  # 1980, the earliest that zip holds: equal inputs give equal bytes.


def copy(source: str, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


def read_project(pyproject: Path, cuda_version: str) -> dict[str, Any]:
    """The file describes the CUDA 13 wheel. Another has its own JAX plugin and a local version."""
    text = pyproject.read_text()
    if cuda_version == "13":
        return tomllib.loads(text)
    project = tomllib.loads(re.sub(r"(jax\[cuda|NVIDIA CUDA :: )13", rf"\g<1>{cuda_version}", text))
    project["project"]["version"] += f"+cuda{cuda_version}"
    return project


def lay_out(args: argparse.Namespace, tree: Path) -> None:
    project = read_project(args.pyproject, args.cuda_version)
    metadata = StandardMetadata.from_pyproject(project, args.pyproject.parent, "2.4")
    metadata.license_files = [Path(name) for _, name in args.notice]
    info = tree / f"{metadata.name}-{metadata.version}.dist-info"

    for source, name in args.file:
        copy(source, tree / name)
    for source, name in args.notice:
        copy(source, info / "licenses" / name)
    (info / "METADATA").write_bytes(bytes(metadata.as_rfc822()))
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: bazel\nRoot-Is-Purelib: false\nTag: {args.tag}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", required=True, help="the folder to write the wheel in")
    parser.add_argument("--pyproject", required=True, type=Path)
    parser.add_argument("--tag", required=True)
    parser.add_argument("--cuda-version", required=True)
    for option in ("--file", "--notice"):
        parser.add_argument(option, nargs=2, action="append", metavar=("SOURCE", "NAME"))
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as tree:
        lay_out(args, Path(tree))
        subprocess.run(
            [sys.executable, "-m", "wheel", "pack", tree, "--dest-dir", args.output],
            env={**os.environ, "SOURCE_DATE_EPOCH": _FIXED_TIME},
            stdout=subprocess.DEVNULL,
            check=True,
        )


if __name__ == "__main__":
    main()
