"""Sorts tokens by expert, given a dense routing map, and back.

A routing map does not bound a token's experts as `te_jax.permute` needs, so this is plain JAX.

A token's row of `row_id_map` [T,2E+1] holds E output rows, their E experts, and the count n of
those that are in use. Entries past the first n are -1.
"""

import jax
import jax.numpy as jnp

from te_jax._src.base.checks import check_shape
from te_jax._src.base.router import check_integer
from te_jax.compat import _alignment

__all__ = ["token_combine", "token_dispatch"]


def _as_rows(array: jax.Array) -> jax.Array:
    return array.reshape(-1, array.shape[-1])


def _make_row_id_map(routed: jax.Array, counts: jax.Array) -> jax.Array:
    rows = _alignment.starts(counts) + jnp.cumsum(routed, axis=0, dtype=jnp.int32) - 1
    experts = jnp.argsort(~routed, axis=1).astype(jnp.int32)  # the token's own come first
    in_use = jnp.take_along_axis(routed, experts, axis=1)
    return jnp.column_stack(
        [
            jnp.where(in_use, jnp.take_along_axis(rows, experts, axis=1), -1),
            jnp.where(in_use, experts, -1),
            routed.sum(axis=1, dtype=jnp.int32),
        ]
    )


def _sources(
    row_id_map: jax.Array, pad_offsets: jax.Array | None, size: int
) -> tuple[jax.Array, jax.Array]:
    """The token and the expert of each of `size` rows. A padding row's token is T."""
    tokens = len(row_id_map)
    rows, experts = jnp.split(row_id_map[:, :-1], 2, axis=1)
    padded = rows if pad_offsets is None else rows + pad_offsets[experts]
    targets = jnp.where(rows >= 0, padded, size)
    return (
        jnp.full(size, tokens).at[targets].set(jnp.arange(tokens)[:, None], mode="drop"),
        jnp.zeros(size, jnp.int32).at[targets].set(experts, mode="drop"),
    )


def _take(array: jax.Array, *indices: jax.Array) -> jax.Array:
    # Widened, so that the gradient is summed in float32.
    wide = array.astype(jnp.promote_types(array.dtype, jnp.float32))
    return wide.at[indices].get(mode="fill", fill_value=0).astype(array.dtype)


def token_dispatch(
    inp: jax.Array,
    routing_map: jax.Array,
    num_out_tokens: int,
    probs: jax.Array | None = None,
    align_size: int | None = None,
) -> tuple[jax.Array, jax.Array | None, jax.Array, jax.Array | None, jax.Array]:
    """Copies each token of inp [...,H] to the experts that `routing_map` [...,E] marks.

    `num_out_tokens` must be at least the number of marks. With `align_size`, each expert's rows
    are padded with zeros to a multiple of it, and the result has room for the worst case.

    Returns:
      (rows, the rows' probs or None, row_id_map, pad_offsets [E] or None, rows an expert [E]).
    """
    check_integer("num_out_tokens", num_out_tokens, 1)
    inp, routed = _as_rows(inp), _as_rows(routing_map).astype(bool)
    tokens, experts = check_shape("routing_map", routed, "T E", T=len(inp))
    counts = routed.sum(axis=0, dtype=jnp.int32)
    row_id_map = _make_row_id_map(routed, counts)

    size, sizes, pad_offsets = num_out_tokens, counts, None
    if align_size is not None:
        check_integer("align_size", align_size, 1)
        size = (num_out_tokens + experts * (align_size - 1)) // align_size * align_size
        sizes = _alignment.round_up(counts, align_size)
        pad_offsets = _alignment.starts(sizes - counts)
    token, expert = _sources(row_id_map, pad_offsets, size)
    if probs is not None:
        check_shape("probs", _as_rows(probs), "T E", T=tokens, E=experts)
        probs = _take(_as_rows(probs), token, expert)
    return _take(inp, token), probs, row_id_map, pad_offsets, sizes


def token_combine(
    inp: jax.Array,
    row_id_map: jax.Array,
    merging_probs: jax.Array | None = None,
    pad_offsets: jax.Array | None = None,
) -> jax.Array:
    """Sums each token's rows of inp [M,H] into [T,H], weighted by `merging_probs` [...,E]."""
    size, _ = check_shape("inp", inp, "M H")
    tokens, width = check_shape("row_id_map", row_id_map, "T 2E+1")
    token, expert = _sources(row_id_map, pad_offsets, size)
    wide = inp.astype(jnp.promote_types(inp.dtype, jnp.float32))
    if merging_probs is not None:
        check_shape("merging_probs", _as_rows(merging_probs), "T E", T=tokens, E=width // 2)
        wide *= _take(_as_rows(merging_probs), token, expert)[:, None]
    return jax.ops.segment_sum(wide, token, tokens).astype(inp.dtype)
