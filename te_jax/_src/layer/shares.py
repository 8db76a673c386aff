"""Brings a device the tokens that its share of the weights must see, and joins the results."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from te_jax._src.core.arrays import sum_in_order
from te_jax._src.core.derivatives import collective
from te_jax._src.core.dtypes import widen
from te_jax._src.core.meshes import Axes, vary_over
from te_jax._src.layer.placement import Placement


def in_shares(
    placement: Placement, compute: Callable[..., tuple[jax.Array, Any]], *rows: jax.Array | None
) -> tuple[jax.Array, Any]:
    """`compute(*rows)`, which gives this device's term of y [T, H] and whatever else it likes.

    Each of `rows` has a row for each token. Padding is -1 in integers, and otherwise zero.
    """
    tokens = jax.tree.leaves(rows)[0].shape[0]
    if placement.uneven:
        rows = jax.tree.map(functools.partial(_own_rows, placement.uneven), rows)
    if placement.sequence or placement.summed:
        term, rest = compute(*jax.tree.map(functools.partial(_spread, placement), rows))
        y = _join(placement, term)
    else:
        y, rest = compute(*rows)
    for axis in reversed(placement.uneven):
        gather = functools.partial(lax.all_gather, axis_name=axis, tiled=True, to="invarying")
        y = collective(gather, y)
    return (y[:tokens] if placement.uneven else y), rest


def on_first(axes: Axes, array: jax.Array) -> jax.Array:
    """Zeros on all but the first device of `axes`, so that a sum over them counts `array` once."""
    return jnp.where(lax.axis_index(axes) == 0, array, jnp.zeros_like(array)) if axes else array


def _own_rows(axes: Axes, rows: jax.Array) -> jax.Array:
    devices = lax.axis_size(axes)
    share = -(-len(rows) // devices)
    padding = [(0, share * devices - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    fill = -1 if jnp.issubdtype(rows.dtype, jnp.integer) else 0
    rows = vary_over(axes, jnp.pad(rows, padding, constant_values=rows.dtype.type(fill)))
    return lax.dynamic_slice_in_dim(rows, lax.axis_index(axes) * share, share)


def _copy_out(placement: Placement, rows: jax.Array) -> jax.Array:
    if placement.sequence:
        rows = lax.all_gather(rows, placement.sequence, tiled=True)
    return vary_over(placement.summed, rows)


def _add_up(placement: Placement, terms: jax.Array) -> jax.Array:
    total = widen(terms)
    if placement.sequence:
        total = lax.psum_scatter(total, placement.sequence, tiled=True)
    return lax.psum(total, placement.summed).astype(terms.dtype)


def _add_up_in_order(placement: Placement, terms: jax.Array) -> jax.Array:
    """A collective sum's order depends on its size and on an element's place, so this gathers."""
    terms = terms[None]
    for axis in placement.replicas + placement.tensor:
        to = "varying" if axis in placement.sequence else "invarying"
        terms = lax.all_gather(vary_over((axis,), terms), axis, tiled=True, to=to)
    if placement.sequence:
        share = terms.shape[1] // lax.axis_size(placement.sequence)
        terms = lax.dynamic_slice_in_dim(
            terms, lax.axis_index(placement.sequence) * share, share, 1
        )
    return sum_in_order(widen(terms)).astype(terms.dtype)


def _total(placement: Placement, terms: jax.Array) -> jax.Array:
    return (_add_up_in_order if placement.sums_in_order else _add_up)(placement, terms)


# Each is the other's transpose. JAX's own would sum in 16 bits, and send copies in 32.
_copies, _join = (jax.custom_vjp(move, nondiff_argnums=(0,)) for move in (_copy_out, _total))
_copies.defvjp(lambda *given: (_copy_out(*given), None), lambda p, _, dy: (_add_up(p, dy),))
_join.defvjp(lambda *given: (_total(*given), None), lambda p, _, dy: (_copy_out(p, dy),))


def _spread(placement: Placement, rows: jax.Array) -> jax.Array:
    return (_copies if jnp.issubdtype(rows.dtype, jnp.floating) else _copy_out)(placement, rows)
