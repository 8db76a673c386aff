"""The build backend behind `pip install`: Bazel's wheel, for the Python that is running."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_CUDA_OPTIONS = {
    "true": "--//:cuda=true",
    "false": "--//:cuda=false",
    "12": "--//:cuda_version=12",
    "13": "--//:cuda_version=13",
}


class UnsupportedOperation(Exception):
    """Tells a frontend to build the wheel straight from the checkout."""


def build_sdist(sdist_directory: str, config_settings: dict[str, str] | None = None) -> str:
    raise UnsupportedOperation("te_jax has no source distribution; install from a git checkout.")


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """Takes one setting, as in `pip install --config-settings cuda=12`."""
    settings = {"cuda": "true", **(config_settings or {})}
    if settings.keys() != {"cuda"} or settings["cuda"] not in _CUDA_OPTIONS:
        raise ValueError(
            f"te_jax's only build setting is cuda={'|'.join(_CUDA_OPTIONS)}, not {config_settings}"
        )

    # No server and no output tree may outlive the build. The caches make the next one quick.
    with tempfile.TemporaryDirectory() as scratch:
        bazel = [sys.executable, "bazelw", "--batch", f"--output_base={scratch}/base"]
        options = [
            f"--//:python=py{sys.version_info.major}{sys.version_info.minor}",
            _CUDA_OPTIONS[settings["cuda"]],
            f"--symlink_prefix={scratch}/",
        ]
        subprocess.run([*bazel, "build", *options, "//:wheel"], check=True)
        (wheel,) = Path(scratch, "bin/dist").iterdir()
        shutil.copyfile(wheel, Path(wheel_directory, wheel.name))
    return wheel.name
