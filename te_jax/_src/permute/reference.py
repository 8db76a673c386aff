"""Sorting and row movement in plain JAX: the definition that the kernels follow."""

import jax
import jax.numpy as jnp

from te_jax._src.core.arrays import count_ids, take
from te_jax._src.core.dtypes import widen


def sort_slots(expert_ids: jax.Array, num_experts: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The fields of the `Plan` that sorts `expert_ids` [T, k] stably."""
    ids = expert_ids.ravel()
    used = (ids >= 0) & (ids < num_experts)
    slots = jnp.argsort(jnp.where(used, ids, num_experts), stable=True).astype(jnp.int32)
    rows = jnp.zeros_like(slots).at[slots].set(jnp.arange(ids.size, dtype=jnp.int32))
    slot_rows = jnp.where(used, rows, -1).reshape(expert_ids.shape)
    return count_ids(ids, num_experts), jnp.where(used[slots], slots, -1), slot_rows


def gather_rows(
    x: jax.Array, row_slots: jax.Array, weights: jax.Array | None, top_k: int
) -> jax.Array:
    """Each row's token of `x` [T, H], times its slot's weight: [R, H]."""
    rows = take(x, row_slots // top_k)
    if weights is None:
        return rows
    return (widen(rows) * take(weights.ravel(), row_slots)[:, None]).astype(x.dtype)


def sum_slots(
    rows: jax.Array, slot_rows: jax.Array, weights: jax.Array | None, initial: jax.Array | None
) -> jax.Array:
    """`initial` plus the weighted sum of each token's `rows` [R, H]: [T, H]."""
    terms = widen(take(rows, slot_rows))
    if weights is not None:
        terms *= jnp.where(slot_rows >= 0, weights, 0)[..., None]
    total = terms.sum(1)
    return (total if initial is None else total + widen(initial)).astype(rows.dtype)


def slot_dots(rows: jax.Array, x: jax.Array, slot_rows: jax.Array) -> jax.Array:
    """The dot product of each used slot's row with its token of `x`: [T, k]."""
    tokens = jnp.where(slot_rows[..., None] >= 0, widen(x)[:, None], 0)
    return (widen(take(rows, slot_rows)) * tokens).sum(-1)
