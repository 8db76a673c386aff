"""Installs the files in third_party/locks, each once, into a cache that all checkouts share.

`locks.py NAME` prints the folder that NAME.lock is installed in. The name's suffix picks the
installer: `gcc.conda` is a conda-forge prefix and `pypi.py312` a folder of wheels for that Python.
A name with `.aarch64` before its suffix holds that processor's packages, to build against.
This runs on the machine's own Python, so it needs nothing but the standard library and pip.
"""

import asyncio
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import host

ROOT = Path(__file__).resolve().parent.parent
LOCKS = ROOT / "third_party/locks"
CACHE = Path(os.environ.get("TE_JAX_CACHE") or "~/.cache/te_jax").expanduser().absolute()
CONDA_CHANNEL = os.environ.get("TE_JAX_CONDA_CHANNEL", "conda-forge")
CONDA_PLATFORMS = {"x86_64": ["linux-64", "noarch"], "aarch64": ["linux-aarch64", "noarch"]}

# The user's pip configuration says where packages come from, but not which or where they go.
_PIP_OVERRIDES = {"PIP_CONSTRAINT": os.devnull, "PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0"}


def _folder_for(name: str, key: bytes) -> Path:
    return CACHE / "installed" / f"{name}-{hashlib.sha256(key).hexdigest()[:12]}"


def cached_folder(name: str, key: bytes, fill: Callable[[Path], None]) -> Path:
    """Returns the cache's folder for `key`, which one process fills while any others wait."""
    folder = _folder_for(name, key)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.flock", "w") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            (folder / ".complete").touch()
    return folder


def is_installed(name: str) -> bool:
    return (_folder_for(name, (LOCKS / f"{name}.lock").read_bytes()) / ".complete").exists()


def processor_of(name: str) -> str:
    """The processor whose packages a lock, or a table of requirements.toml, holds."""
    return "aarch64" if "aarch64" in name.split(".") else "x86_64"


def install(name: str) -> Path:
    """Returns the folder that holds the packages of `name`.lock, installing them if need be."""
    lock = LOCKS / f"{name}.lock"

    def fill(folder: Path) -> None:
        installer = name.rpartition(".")[2]
        source = "conda-forge" if installer == "conda" else "PyPI"
        print(f"Fetching {lock.name} from {source}", file=sys.stderr)
        if installer == "conda":
            asyncio.run(_install_conda(lock, folder))
        else:
            _install_wheels(lock, folder, interpreter(installer))

    return cached_folder(name, lock.read_bytes(), fill)


def interpreter(python: str) -> Path:
    """Returns the locked interpreter for a name such as "py312", or this one for "host"."""
    if python == "host":
        return Path(sys.executable)
    return install(f"python{python.removeprefix('py')}.conda") / "bin/python3"


def import_rattler() -> ModuleType:
    """Returns py-rattler, the conda client."""
    sys.path.insert(0, str(install("rattler.host")))
    import rattler

    return rattler


def _install_wheels(lock: Path, folder: Path, python: Path) -> None:
    # The machine's Python may find its pip through PYTHONPATH; a locked one must ignore that.
    command = [python] if python == interpreter("host") else [python, "-I"]
    options = ["-qq", "--no-deps", "--no-compile", "--require-hashes", "--only-binary=:all:"]
    # Locks name only the wheels that the oldest supported glibc runs, so pip must choose those.
    glibcs = ["2014", *(f"_2_{minor}" for minor in range(5, host.GLIBC_MINOR + 1))]
    options += [f"--platform=manylinux{glibc}_{processor_of(lock.name)}" for glibc in glibcs]
    subprocess.run(
        [*command, "-m", "pip", "install", *options, "-t", folder, "-r", lock],
        env={**os.environ, **_PIP_OVERRIDES},
        stdout=sys.stderr,
        check=True,
    )
    # Bytecode written in a sandbox is lost with it, so every test would compile JAX again.
    # Some packages ship .py files that are not Python, which is no reason to stop.
    subprocess.run([*command, "-m", "compileall", "-qq", "-j0", "-x", "/tests/", folder])


async def _install_conda(lock: Path, prefix: Path) -> None:
    rattler = import_rattler()
    names = {sha256: name for name, _, _, sha256 in map(str.split, lock.read_text().splitlines())}
    gateway = rattler.Gateway(cache_dir=CACHE / "conda")
    platforms = CONDA_PLATFORMS[processor_of(lock.name)]
    found = await gateway.query([CONDA_CHANNEL], platforms, [*names.values()], False)
    offered = {record.sha256.hex(): record for batch in found for record in batch if record.sha256}
    if missing := [name for sha256, name in names.items() if sha256 not in offered]:
        sys.exit(f"{lock}: {CONDA_CHANNEL} has no package with the locked hash for {missing}")
    records = [offered[sha256] for sha256 in names]
    await rattler.install(records, prefix, cache_dir=CACHE / "conda", show_progress=False)
    for record in records:
        # Installing leaves a package's licences behind, and the wheel must carry some of them.
        name = record.name.normalized
        licences = CACHE / f"conda/{name}-{record.version}-{record.build}/info/licenses"
        if licences.is_dir():
            shutil.copytree(licences, prefix / "licenses" / name)
    _adapt_gcc_to_bazel(prefix)


def _adapt_gcc_to_bazel(prefix: Path) -> None:
    # The specs file would put this prefix in the RPATH of everything that is linked.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.unlink()
    # ld looks for a script's absolute paths outside the sysroot when it reaches the script
    # through the sandbox's symlinks. A leading "=" keeps them inside.
    for script in prefix.glob("*/sysroot/usr/lib64/lib*.so"):
        if script.is_symlink() or not script.read_bytes().startswith(b"/* GNU ld script"):
            continue
        text = re.sub(r" (/usr)?/lib(64)?/", r" =\1/lib\2/", script.read_text())
        script.unlink()  # It is a hard link into the package cache.
        script.write_text(text)


if __name__ == "__main__":
    host.require_supported()
    print(install(sys.argv[1]), flush=True)
    # Just after an install, rattler's threads can abort an interpreter that is shutting down.
    os._exit(0)
