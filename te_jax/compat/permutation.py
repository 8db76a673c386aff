"""Sorts tokens by expert, given a dense routing map, and back.

A token's row of `row_id_map` [T,2E+1] holds E output rows, their E experts, and the count n of
those that are in use. Entries past the first n are -1.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from te_jax._src.core import checks
from te_jax._src.core.arrays import take
from te_jax._src.core.call import Call
from te_jax._src.core.checks import check_integer
from te_jax._src.core.dtypes import FLOATS, widen
from te_jax.compat import _alignment, _missing, _slots
from te_jax.compat._tokens import as_rows, shape_as_rows, whole

__all__ = ["token_combine", "token_dispatch"]

__getattr__ = _missing.getattr_of(__name__)

Dispatched = tuple[jax.Array, jax.Array | None, jax.Array, jax.Array | None, jax.Array]


def _count_marks(routing_map: Any) -> Any:
    """An int32 scalar, which is NumPy's unless it is being traced."""
    library = jnp if isinstance(routing_map, jax.Array) else np
    marks = library.count_nonzero(routing_map)
    if isinstance(marks, jax.core.Tracer):
        return marks.astype(np.int32)
    return np.asarray(marks, np.int32)


def _find_excess(num_out_tokens: int, marks: np.ndarray) -> str | None:
    if marks <= num_out_tokens:
        return None
    return f"routing_map has {marks} marks, but num_out_tokens is {num_out_tokens}"


def _find_missing_row(
    size: int, row_id_map: np.ndarray, pad_offsets: np.ndarray | None = None
) -> str | None:
    rows, experts = np.split(row_id_map[:, :-1], 2, axis=1)
    padded = rows if pad_offsets is None else rows + pad_offsets.take(experts, mode="clip")
    last = padded.max(where=rows >= 0, initial=-1)
    return f"row_id_map names row {last}, but inp has {size} rows" if last >= size else None


def _make_row_id_map(routed: jax.Array, limit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The map of the first `limit` marks, in the order of their experts, and each expert's rows."""
    counts = routed.sum(axis=0, dtype=jnp.int32)
    rows = _alignment.starts(counts)[None] + jnp.cumsum(routed, axis=0, dtype=jnp.int32) - 1
    routed &= rows < limit
    experts = jnp.argsort(~routed, axis=1).astype(jnp.int32)  # the token's own come first
    in_use = jnp.take_along_axis(routed, experts, axis=1)
    columns = [
        jnp.where(in_use, jnp.take_along_axis(rows, experts, axis=1), -1),
        jnp.where(in_use, experts, -1),
        routed.sum(axis=1, dtype=jnp.int32),
    ]
    return jnp.column_stack(columns), _alignment.cut(counts, limit)


def _slot_rows(row_id_map: jax.Array, pad_offsets: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Each token's rows [T,E], counting the padding, and their experts."""
    rows, experts = jnp.split(row_id_map[:, :-1], 2, axis=1)
    if pad_offsets is None:
        return rows, experts
    return jnp.where(rows >= 0, rows + pad_offsets[experts], -1), experts


def _row_probs(probs: Any, slot_rows: jax.Array, experts: jax.Array, size: int) -> Any:
    if probs is None:
        return None
    tokens = jnp.arange(len(experts), dtype=jnp.int32)[:, None]
    places = _slots.scattered(tokens * experts.shape[1] + experts, slot_rows, size)
    return take(probs.ravel(), places)


@functools.partial(jax.jit, static_argnames=("size", "align_size", "call"))
def _dispatch(*arrays: Any, size: int, align_size: int | None, call: Call) -> Dispatched:
    inp, routed, probs, limit = whole(arrays)
    row_id_map, counts = _make_row_id_map(as_rows(routed).astype(bool), limit)
    sizes = _alignment.round_up(counts, align_size or 1)
    pad_offsets = None if align_size is None else _alignment.starts(sizes - counts)
    slot_rows, experts = _slot_rows(row_id_map, pad_offsets)
    if jnp.issubdtype(inp.dtype, jnp.floating):
        rows = _slots.copy_out(_for_kernels(as_rows(inp)), slot_rows, size, call).astype(inp.dtype)
    else:
        tokens = jax.lax.broadcasted_iota(jnp.int32, slot_rows.shape, 0)
        rows = take(as_rows(inp), _slots.scattered(tokens, slot_rows, size))
    return rows, _row_probs(probs, slot_rows, experts, size), row_id_map, pad_offsets, sizes


@functools.partial(jax.jit, static_argnames="call")
def _combine(*arrays: Any, call: Call) -> jax.Array:
    inp, row_id_map, probs, pad_offsets = whole(arrays)
    slot_rows, experts = _slot_rows(row_id_map, pad_offsets)
    weights = _row_probs(probs, slot_rows, experts, len(inp))
    return _slots.add_up(_for_kernels(inp), slot_rows, weights, call).astype(inp.dtype)


def _for_kernels(rows: jax.Array) -> jax.Array:
    return rows if rows.dtype in FLOATS else widen(rows)


def token_dispatch(
    inp: ArrayLike,
    routing_map: ArrayLike,
    num_out_tokens: int,
    probs: ArrayLike | None = None,
    align_size: int | None = None,
) -> Dispatched:
    """Copies each token of inp [...,H] to the experts that `routing_map` [...,E] marks.

    More marks than `num_out_tokens` are an error. Where `routing_map` is traced, the last experts'
    are dropped instead, from the counts and `row_id_map` too. With `align_size`, each expert's
    rows are padded with zeros to a multiple of it, and the result has room for the worst case.

    Returns:
      (rows, the rows' probs or None, row_id_map, pad_offsets [E] or None, rows an expert [E]).
    """
    call = Call.here("token_dispatch")
    check_integer("num_out_tokens", num_out_tokens, 1, checks.MAX_ROWS)
    inp, routed = checks.as_array("inp", inp), checks.as_array("routing_map", routing_map)
    tokens, _ = shape_as_rows("inp", inp, "T H")
    _, experts = shape_as_rows("routing_map", routed, "T E", T=tokens)
    checks.check_limit("entries in routing_map", tokens * experts, checks.MAX_ROWS)
    if probs is not None:
        probs = checks.as_float("probs", probs)
        shape_as_rows("probs", probs, "T E", T=tokens, E=experts)

    size = num_out_tokens = int(num_out_tokens)
    if align_size is not None:
        check_integer("align_size", align_size, 1)
        align_size = int(align_size)
        size = (num_out_tokens + experts * (align_size - 1)) // align_size * align_size
        checks.check_limit("rows, with the padding of align_size,", size, checks.MAX_ROWS)
    find_excess = functools.partial(_find_excess, num_out_tokens)
    marks = checks.check_values(call, find_excess, _count_marks(routing_map))
    limit = jnp.minimum(marks, num_out_tokens)
    return _dispatch(inp, routed, probs, limit, size=size, align_size=align_size, call=call)


def token_combine(
    inp: ArrayLike,
    row_id_map: ArrayLike,
    merging_probs: ArrayLike | None = None,
    pad_offsets: ArrayLike | None = None,
) -> jax.Array:
    """Sums each token's rows of inp [M,H] into [T,H], weighted by `merging_probs` [...,E]."""
    call = Call.here("token_combine")
    inp = checks.as_array("inp", inp)
    size, _ = checks.check_shape("inp", inp, "M H")
    checks.check_limit("rows in inp", size, checks.MAX_ROWS)
    rows = checks.as_int32("row_id_map", row_id_map)
    tokens, width = checks.check_shape("row_id_map", rows, "T 2E+1")
    if width % 2 == 0:
        raise ValueError(f"row_id_map must have shape [T, 2E+1]; got {[tokens, width]}.")
    checks.check_limit("tokens times experts", tokens * (width // 2), checks.MAX_ROWS)
    if merging_probs is not None:
        merging_probs = checks.as_float("merging_probs", merging_probs)
        shape_as_rows("merging_probs", merging_probs, "T E", T=tokens, E=width // 2)
    offsets = []
    if pad_offsets is not None:
        pad_offsets = checks.as_int32("pad_offsets", pad_offsets)
        checks.check_shape("pad_offsets", pad_offsets, "E", E=width // 2)
        offsets = [pad_offsets]
    rows = checks.check_values(call, functools.partial(_find_missing_row, size), rows, *offsets)
    return _combine(inp, rows, merging_probs, pad_offsets, call=call)
