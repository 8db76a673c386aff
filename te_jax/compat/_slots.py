"""Moves rows to and from tokens that may have any number of them, with sums in a fixed order.

te_jax's kernels take at most `MAX_TOP_K` slots a token. So a token with more is cut into pieces of
that many, and the pieces are its slots in a further step.
"""

import jax
import jax.numpy as jnp

from te_jax._src.core import checks
from te_jax._src.core.arrays import take
from te_jax._src.core.call import Call
from te_jax._src.permute.plan import Plan
from te_jax._src.permute.primitives import gather_rows, sum_slots


def copy_out(tokens: jax.Array, slot_rows: jax.Array, rows: int, call: Call) -> jax.Array:
    """[rows,H] from tokens [T,H]. `slot_rows` [T,any] has each token's rows first, and then -1."""
    for plan in reversed(_plans(slot_rows, rows)):
        tokens = gather_rows(tokens, plan, call=call)
    return tokens


def add_up(
    rows: jax.Array, slot_rows: jax.Array, row_weights: jax.Array | None, call: Call
) -> jax.Array:
    """[T,H]: the sum of each token's `rows`, times their weights."""
    first, *later = _plans(slot_rows, len(rows))
    weights = None if row_weights is None else take(row_weights, first.slot_rows)
    sums = sum_slots(rows, first, weights, call=call)
    for plan in later:
        sums = sum_slots(sums, plan, call=call)
    return sums


def _plans(slot_rows: jax.Array, rows: int) -> list[Plan]:
    """The steps from the rows to the tokens."""
    (tokens, width), most = slot_rows.shape, checks.MAX_TOP_K
    if width <= most:
        return [_plan(slot_rows, rows)]
    pieces = jnp.pad(slot_rows, ((0, 0), (0, -width % most)), constant_values=-1).reshape(-1, most)
    used = pieces[:, 0] >= 0
    room = min(len(pieces), tokens + rows // most)  # Only a token's last piece is not full.
    numbers = jnp.where(used, jnp.cumsum(used, dtype=jnp.int32) - 1, -1)
    kept = scattered(pieces, numbers, room)
    return [_plan(kept, rows), *_plans(numbers.reshape(tokens, -(-width // most)), room)]


def _plan(slot_rows: jax.Array, rows: int) -> Plan:
    checks.check_limit("slots (tokens times their experts)", slot_rows.size, checks.MAX_ROWS)
    slots = jnp.arange(slot_rows.size, dtype=jnp.int32)
    return Plan(jnp.full(1, rows, jnp.int32), scattered(slots, slot_rows.ravel(), rows), slot_rows)


def scattered(values: jax.Array, places: jax.Array, size: int) -> jax.Array:
    """int32 `values` at their `places`, if those are in range, and -1 elsewhere."""
    blank = jnp.full((size, *values.shape[places.ndim :]), -1, jnp.int32)
    return blank.at[places].set(values, mode="drop", wrap_negative_indices=False)
