"""Makes TransformerEngine's module names resolve to ours."""

import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from te_jax.compat import _missing

_ROOT = "transformer_engine"
_JAX_MODULES = (
    "checkpoint_policies",
    "cpp_extensions",
    "cpp_extensions.ep",
    "dense",
    "ep",
    "flax",
    "flax.module",
    "moe",
    "permutation",
    "quantize",
    "router",
    "sharding",
    "version_utils",
)
# Ours for each of TransformerEngine's modules. None is a package that only holds others.
MODULES = {
    _ROOT: None,
    f"{_ROOT}.common": None,
    f"{_ROOT}.common.recipe": "te_jax.compat.recipe",
    f"{_ROOT}.jax": "te_jax.compat",
    **{f"{_ROOT}.jax.{name}": f"te_jax.compat.{name}" for name in _JAX_MODULES},
}


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if fullname.partition(".")[0] != _ROOT:
            return None
        if fullname not in MODULES:
            # With its `name` set, `from package import module` would drop this message.
            raise ModuleNotFoundError(_missing.describe(fullname))
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if ours := MODULES[name]:
            sys.modules[name] = importlib.import_module(ours)
        else:
            vars(module)["__getattr__"] = _missing.getattr_of(name)
        if name == _ROOT:  # As in TransformerEngine, it comes with its frameworks.
            importlib.import_module(f"{_ROOT}.common")
            importlib.import_module(f"{_ROOT}.jax")


_aliases = _Aliases()


def install() -> None:
    """Makes `import transformer_engine.jax` give `te_jax.compat`, in this process.

    It hides any real TransformerEngine that is installed. Calling it again does nothing.
    """
    if _aliases in sys.meta_path:
        return
    if sys.modules.get(_ROOT):
        raise RuntimeError(
            f"{sys.modules[_ROOT]!r} is already imported, so te_jax cannot take its place. Call "
            "te_jax.compat.install() first, or start the program with `python -m te_jax run`."
        )
    sys.meta_path.insert(0, _aliases)
