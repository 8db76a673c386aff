"""The MoE functions of `transformer_engine.jax` 2.21, tokamax and megablox, on te_jax's own.

Port a program by calling `install()` before it imports TransformerEngine, or by replacing
`transformer_engine.jax` with `te_jax.compat` in its imports.
"""

import importlib
from types import ModuleType

from te_jax.compat import (
    _missing,
    checkpoint_policies,
    cpp_extensions,
    dense,
    ep,
    megablox,
    moe,
    permutation,
    quantize,
    recipe,
    router,
    sharding,
    tokamax,
    version_utils,
)
from te_jax.compat._install import install
from te_jax.compat.sharding import MeshResource

__all__ = [
    "MeshResource",
    "checkpoint_policies",
    "cpp_extensions",
    "dense",
    "ep",
    "install",
    "megablox",
    "moe",
    "permutation",
    "quantize",
    "recipe",
    "router",
    "sharding",
    "tokamax",
    "version_utils",
]


def __getattr__(name: str) -> ModuleType:
    if name == "flax":  # Flax is optional, and slow to import.
        return importlib.import_module(f"{__name__}.flax")
    raise _missing.error(__name__, name)
