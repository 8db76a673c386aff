"""What the command lines of generate.py and finetune.py share."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

import jax
from matplotlib.figure import Figure

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
FORMATS = ["fp8", "int4", "mxfp4"]


def fail(message: str) -> NoReturn:
    sys.exit(f"{Path(sys.argv[0]).stem}: {message}")


def enter_users_folder() -> None:
    """`bazel run` starts in its own folder, but relative paths are the user's."""
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))


def user_path(text: str) -> Path:
    """A shell leaves the ~ of --flag=~/file alone."""
    return Path(os.path.expanduser(text))


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", type=user_path, metavar="FOLDER", help="a Granite MoE checkpoint of your own")
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU, else float32")
    add("--quantization", choices=FORMATS, help="keep the experts' weights in this format")


def chosen_dtype(arguments: argparse.Namespace) -> str:
    return arguments.dtype or ("bfloat16" if jax.default_backend() == "gpu" else "float32")


def check_picture(path: Path) -> None:
    """Exits unless the picture can go to `path`, and would replace nothing but another PNG."""
    try:
        with path.open("r+b") as file:
            if file.read(len(PNG_SIGNATURE)) not in (PNG_SIGNATURE, b""):
                fail(f"will not replace {path}, which is not a PNG picture")
    except FileNotFoundError:
        if not os.access(path.resolve().parent, os.W_OK):
            fail(f"cannot write {path}: its folder is missing or read-only")
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror or error}")


def save_figure(figure: Figure, path: Path) -> None:
    check_picture(path)  # Again, since the run took a while.
    figure.savefig(path, format="png")
