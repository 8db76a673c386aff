#!/usr/bin/env python3
"""Runs the locked ruff, clang-format, buildifier and mypy on the checkout."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import locks

_STARLARK = [":(glob)**/BUILD", ":(glob)**/WORKSPACE*", "*.BUILD", "*.bazel", "*.bzl"]
_BUILDIFIER_WARNINGS = "-function-docstring-args,-function-docstring-return"


def files(*patterns: str) -> list[str]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *patterns]
    listed = subprocess.check_output(command, text=True).splitlines()
    return [path for path in listed if os.path.exists(path)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="rewrite what can be mended")
    fix = parser.parse_args().fix

    os.chdir(locks.ROOT)
    linters = locks.install("lint.py312")
    os.environ["PYTHONPATH"] = f"{linters}{os.pathsep}{locks.install('pypi.py312')}"
    python_files = files("*.py", "*.pyi", "bazelw")
    checks: dict[str, list[str | Path]] = {
        "ruff check": [linters / "bin/ruff", "check", "-q", *["--fix"] * fix, *python_files],
        "ruff format": [
            linters / "bin/ruff",
            "format",
            "-q",
            *["--diff"] * (not fix),
            *python_files,
        ],
        "clang-format": [
            linters / "clang_format/data/bin/clang-format",
            *(["-i"] if fix else ["--dry-run", "--Werror"]),
            *files("*.cc", "*.cu", "*.cuh", "*.h"),
        ],
        "buildifier": [
            locks.install("tools.conda") / "bin/buildifier",
            "-mode=fix" if fix else "-mode=check",
            "-lint=warn",
            f"-warnings={_BUILDIFIER_WARNINGS}",
            *files(*_STARLARK),
        ],
        "mypy": [locks.interpreter("py312"), "-P", "-m", "mypy", "--no-error-summary"],
    }
    if failed := [name for name, command in checks.items() if subprocess.call(command)]:
        sys.exit(f"Failed: {', '.join(failed)}")
    print(f"Clean: {', '.join(checks)}")


if __name__ == "__main__":
    main()
