"""A script that runs `[-m MODULE | SCRIPT] ARGUMENTS`, and starts te_jax once that imports JAX.

Until then it imports only the standard library, so that the program can still set JAX up.
"""

import atexit
import importlib.abc
import importlib.machinery
import os
import pathlib
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Starter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Takes the first import that needs te_jax, starts te_jax, and then makes that import."""

    def __init__(self) -> None:
        self._tally: object = "te_jax served no call: the program did not import JAX."

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if fullname not in ("jax", "te_jax", "transformer_engine"):
            return None
        spec = importlib.machinery.PathFinder.find_spec(fullname) or ModuleSpec(fullname, None)
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        sys.meta_path.remove(self)
        del sys.modules[module.__name__]
        importlib.import_module("te_jax.compat").install()
        self._tally = importlib.import_module("te_jax._src.cli.run.tally").Tally()
        importlib.import_module(module.__name__)

    def report(self) -> None:
        print(self._tally, file=sys.stderr)


def main(arguments: list[str]) -> None:
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(sys.argv[0]))
    sys.path.append(str(pathlib.Path(__file__).parents[4]))  # te_jax may not be installed.
    os.environ.setdefault("TE_JAX_REPLACE_RAGGED_DOT", "1")
    starter = _Starter()
    sys.meta_path.insert(0, starter)
    atexit.register(starter.report)
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
