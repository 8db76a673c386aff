"""Hands the command line to a fresh interpreter.

This one has imported JAX, which read its environment variables then. The program may yet set them.
"""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

_USAGE = """\
usage: python -m te_jax run [-m MODULE | SCRIPT] [ARGUMENTS ...]

Runs a program as python would, but te_jax serves its calls of jax.lax.ragged_dot and of
TransformerEngine's MoE functions. At the end it lists those calls."""


def main(arguments: Sequence[str]) -> NoReturn:
    if list(arguments) in (["-h"], ["--help"]):
        print(_USAGE)
        sys.exit(0)
    is_module = list(arguments[:1]) == ["-m"]
    program = next(iter(arguments[is_module:]), "-")
    if program.startswith("-"):
        _refuse(_USAGE)
    if not is_module and not os.path.exists(program):
        _refuse(f"te_jax: there is no script {program!r}. For a module, put -m before its name.")
    launcher = os.path.join(os.path.dirname(__file__), "launcher.py")
    os.execv(sys.executable, [sys.executable, *_python_options(), launcher, *arguments])


def _refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def _python_options() -> list[str]:
    """Those before `-m te_jax`, such as -u."""
    *options, main = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if main == "te_jax":  # The m may end a run of letters, as in -um.
        options[-1] = options[-1].removesuffix("m")
    return [option for option in options if option != "-"]
