"""What the build needs of its machine. Any Python 3.6 can run this far enough to be refused."""

import importlib.util
import platform
import sys

GLIBC_MINOR = 28
PYTHON_MINOR = 11


def _shortcoming() -> str:
    system, processor = platform.system(), platform.machine()
    if (system, processor) == ("Linux", "aarch64"):
        return (
            "this is aarch64. On an x86_64 machine, `./bazelw build wheel --config=aarch64` "
            "makes a wheel for it"
        )
    if (system, processor) != ("Linux", "x86_64"):
        return f"this is {system} on {processor}"
    library, version = platform.libc_ver()
    if library != "glibc":
        return "this C library is not glibc"
    if sys.version_info < (3, PYTHON_MINOR):
        return f"{sys.executable} is Python {platform.python_version()}"
    if [int(part) for part in version.split(".")[:2]] < [2, GLIBC_MINOR]:
        return f"this glibc is {version}"
    if not importlib.util.find_spec("pip"):
        return f"{sys.executable} has no pip"
    return ""


def require_supported() -> None:
    """Exits, with the reason, on a machine where the locked tools cannot be installed or run."""
    shortcoming = _shortcoming()
    if shortcoming:
        sys.exit(
            f"te_jax builds on Linux x86_64 with glibc 2.{GLIBC_MINOR} or later, and Python "
            f"3.{PYTHON_MINOR} or later with pip, but {shortcoming}."
        )
