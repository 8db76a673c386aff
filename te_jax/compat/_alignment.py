"""TransformerEngine starts each expert's rows on a multiple of an alignment. te_jax does not."""

from typing import TypeVar

import jax
import jax.numpy as jnp

Count = TypeVar("Count", int, jax.Array)


def round_up(count: Count, alignment: int) -> Count:
    return (count + alignment - 1) // alignment * alignment


def starts(sizes: jax.Array) -> jax.Array:
    """Where each of the consecutive groups along the last axis begins."""
    return jnp.cumsum(sizes, axis=-1, dtype=sizes.dtype) - sizes


def cut(sizes: jax.Array, rows: Count) -> jax.Array:
    """What is left of consecutive groups within the first `rows` rows."""
    return jnp.clip(rows - starts(sizes), 0, sizes)


def worst_case_rows(tokens: int, top_k: int, experts: int, alignment: int) -> int:
    """The most aligned rows that `tokens`, each with distinct ids, can send to `experts`."""
    slots = tokens * min(top_k, experts)
    padding = min(experts, slots) * (alignment - 1)
    return min(round_up(slots + padding, alignment), experts * round_up(tokens, alignment))


def _aligned_indices(sizes: jax.Array, alignment: int, rows: int) -> jax.Array:
    """Where each packed row lies once aligned. Rows past the last group fall out of bounds."""
    packed, ends = jnp.arange(rows, dtype=sizes.dtype), starts(sizes) + sizes
    padding = jnp.zeros_like(packed).at[ends].add(round_up(sizes, alignment) - sizes, mode="drop")
    return packed + jnp.where(packed < ends[-1], jnp.cumsum(padding, dtype=sizes.dtype), rows)


def align(rows: jax.Array, sizes: jax.Array, alignment: int) -> jax.Array:
    """Moves packed groups of rows apart, within the same length, leaving zeros between them."""
    if alignment == 1:
        return rows
    indices = _aligned_indices(sizes, alignment, len(rows))
    return jnp.zeros_like(rows).at[indices].set(rows, mode="drop", unique_indices=True)


def pack(rows: jax.Array, sizes: jax.Array, alignment: int) -> jax.Array:
    """The inverse of `align`."""
    if alignment == 1:
        return rows
    indices = _aligned_indices(sizes, alignment, len(rows))
    return rows.at[indices].get(mode="fill", fill_value=0, unique_indices=True)
