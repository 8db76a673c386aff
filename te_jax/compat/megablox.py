"""`jax.experimental.pallas.ops.tpu.megablox.gmm`, on `te_jax.grouped_gemm`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src.core import checks

__all__ = ["gmm"]


def gmm(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    preferred_element_type: DTypeLike = jnp.float32,
    tiling: Any = (128, 128, 128),
    group_offset: jax.Array | None = None,
    existing_out: jax.Array | None = None,
    transpose_rhs: bool = False,
    interpret: bool = False,
) -> jax.Array:
    """Multiplies each group of the rows lhs [M,K] by its matrix in rhs [G,K,N].

    `rhs` holds G of the groups, from `group_offset` on. The other rows are those of `existing_out`,
    or else zero. `tiling` and `interpret` are ignored.
    """
    offset = 0 if group_offset is None else group_offset
    is_whole = group_offset is None and len(rhs) == len(group_sizes)
    out = te.grouped_gemm(
        lhs,
        rhs,
        group_sizes,
        preferred_element_type=preferred_element_type,
        group_offset=None if is_whole else offset,
        transpose_rhs=transpose_rhs,
    )
    if existing_out is None:
        return out
    checks.check_shape("existing_out", existing_out, "M N", M=out.shape[0], N=out.shape[1])
    if existing_out.dtype != out.dtype:
        raise ValueError(
            f"existing_out must have the result's dtype, {out.dtype}; got {existing_out.dtype}."
        )
    sizes = jnp.clip(checks.as_int32("group_sizes", group_sizes), 0, len(out))
    groups = jnp.arange(len(sizes), dtype=jnp.int32) - checks.as_int32("group_offset", offset)
    start, end = (jnp.sum(sizes, where=groups < bound, dtype=jnp.int32) for bound in (0, len(rhs)))
    rows = jnp.arange(len(out), dtype=jnp.int32)[:, None]
    return jnp.where((start <= rows) & (rows < end), out, existing_out)
