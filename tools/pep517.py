"""The build backend behind `pip install`: Bazel's wheel, for the Python that is running."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


class UnsupportedOperation(Exception):
    """Tells a frontend to build the wheel straight from the checkout."""


def build_sdist(sdist_directory: str, config_settings: dict[str, str] | None = None) -> str:
    raise UnsupportedOperation("te_jax has no source distribution; install from a git checkout.")


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """Takes one setting: `pip install --config-settings cuda=false` builds without CUDA."""
    settings = {"cuda": "true", **(config_settings or {})}
    if unknown := sorted(settings.keys() - {"cuda"}):
        raise ValueError(f"te_jax's only build setting is cuda=true|false, not {unknown}")

    # No server and no output tree may outlive the build. The caches make the next one quick.
    with tempfile.TemporaryDirectory() as scratch:
        bazel = [sys.executable, "bazelw", "--batch", f"--output_base={scratch}/base"]
        options = [
            f"--//:python=py{sys.version_info.major}{sys.version_info.minor}",
            f"--//:cuda={settings['cuda']}",
            f"--symlink_prefix={scratch}/",
        ]
        subprocess.run([*bazel, "build", *options, "//:wheel"], check=True)
        (wheel,) = Path(scratch, "bin/dist").iterdir()
        shutil.copyfile(wheel, Path(wheel_directory, wheel.name))
    return wheel.name
