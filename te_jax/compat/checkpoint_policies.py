"""Policies for `jax.checkpoint` that save the results of products."""

from typing import Any

import jax

from te_jax._src.core.remat import PREACTIVATION_NAME
from te_jax._src.gemm.primitives import product_p
from te_jax.compat import _missing
from te_jax.compat.dense import PRODUCT_NAME

__all__ = [
    "checkpoint_dots_and_te_gemms",
    "dots_and_te_gemms_with_no_batch_dims",
    "te_gemms_saveable",
]

__getattr__ = _missing.getattr_of(__name__)

_policies = jax.checkpoint_policies
_is_named = _policies.save_only_these_names(PREACTIVATION_NAME, PRODUCT_NAME)


def te_gemms_saveable(prim: Any, *_: Any, **__: Any) -> bool:
    """Saves what `dense`, `grouped_dense` and the experts of `moe` multiply."""
    return bool(prim.name == product_p.name or _is_named(prim, *_, **__))


dots_and_te_gemms_with_no_batch_dims = _policies.save_from_both_policies(
    _policies.dots_with_no_batch_dims_saveable, te_gemms_saveable
)
checkpoint_dots_and_te_gemms = _policies.save_from_both_policies(
    _policies.dots_saveable, te_gemms_saveable
)
