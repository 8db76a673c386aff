"""The MoE functions of `transformer_engine.jax` 2.19, on te_jax's operations.

Port a program by replacing `transformer_engine.jax` with `te_jax.compat` in its imports.
"""

from te_jax.compat import (
    cpp_extensions,
    dense,
    ep,
    moe,
    permutation,
    quantize,
    router,
    sharding,
    version_utils,
)
from te_jax.compat.sharding import MeshResource

__all__ = [
    "MeshResource",
    "cpp_extensions",
    "dense",
    "ep",
    "moe",
    "permutation",
    "quantize",
    "router",
    "sharding",
    "version_utils",
]
