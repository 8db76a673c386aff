#!/usr/bin/env python3
"""Installs each extra as pip picks it today, and at our lower bounds, and runs its tests.

The `cuda` extra is gigabytes, so it is only resolved, together with all the others.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import locks

# Each extra's tests, and what they need besides it.
_TESTS = {
    "flax": ("tests/flax_layers", ["pytest"]),
    "hf": ("tests/hf", ["pytest", "optax"]),
    "examples": ("tests/examples", ["pytest"]),
}
_BOUNDS = {"newest": "--resolution=highest", "lowest": "--resolution=lowest-direct"}


def run(*command: str | Path, **options: object) -> None:
    subprocess.run(command, check=True, **options)


def uv_pip(*arguments: str | Path) -> None:
    run(locks.install("tools.conda") / "bin/uv", "pip", *arguments, "-q", "--only-binary=:all:")


def check(extra: str, bound: str, python: str, wheel: Path, folder: Path) -> None:
    run(locks.interpreter(python), "-m", "venv", folder)
    executable = folder / "bin/python"
    pip = functools.partial(run, executable, "-m", "pip")
    if bound == "lowest":  # pip keeps what it finds installed.
        uv_pip(
            "install", "-p", executable, _BOUNDS[bound], "-r", "pyproject.toml", "--extra", extra
        )
    pip("install", "--quiet", "--no-compile", f"{wheel}[{extra}]")
    pip("freeze")
    run(executable, "-m", "te_jax", cwd=folder)
    tests, needs = _TESTS[extra]
    pip("install", "--quiet", "--no-compile", *needs)
    # Old packages use what newer ones have deprecated, which is no fault of ours.
    run("tools/with_wheel", executable, "-m", "pytest", "-q", "-o", "filterwarnings=", tests)


def resolve_all(bound: str, python: str, folder: Path) -> None:
    solution = folder / "requirements.txt"
    options = "-p", locks.interpreter(python), _BOUNDS[bound], "--all-extras"
    uv_pip("compile", *options, "pyproject.toml", "-o", solution)
    print(
        *(line for line in solution.read_text().splitlines() if line.startswith(("jax=", "jax-")))
    )


def main() -> None:
    os.chdir(locks.ROOT)
    extras = [
        *tomllib.loads(Path("pyproject.toml").read_text())["project"]["optional-dependencies"]
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extra", action="append", choices=extras, help="default: all")
    parser.add_argument("--bound", action="append", choices=_BOUNDS, help="default: both")
    parser.add_argument("--python", default="py312", choices=["py311", "py312", "py313"])
    arguments = parser.parse_args()
    python = arguments.python

    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["PIP_CONSTRAINT"] = os.devnull
    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch:
        run("./bazelw", "build", "wheel", f"--//:python={python}")
        (built,) = Path("bazel-bin/dist").glob(f"*-cp{python.removeprefix('py')}-*.whl")
        wheel = Path(shutil.copy(built, scratch))  # Another build may replace it meanwhile.
        for extra in arguments.extra or extras:
            for bound in arguments.bound or _BOUNDS:
                print(f"\n== {extra}, {bound}", flush=True)
                with tempfile.TemporaryDirectory() as folder:
                    try:
                        if extra == "cuda":
                            resolve_all(bound, python, Path(folder))
                        else:
                            check(extra, bound, python, wheel, Path(folder))
                        outcomes[extra, bound] = "ok"
                    except subprocess.CalledProcessError:
                        outcomes[extra, bound] = "FAILED"
    for (extra, bound), outcome in outcomes.items():
        print(f"{outcome:8}{extra}, {bound}")
    sys.exit("FAILED" in outcomes.values())


if __name__ == "__main__":
    main()
