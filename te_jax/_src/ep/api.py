"""`te_jax.ep.dispatch` and `combine`."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from te_jax._src.core import checks
from te_jax._src.core.call import Call
from te_jax._src.ep import primitives
from te_jax._src.ep.delivery import deliver, make_layout
from te_jax._src.ep.layout import Itinerary, Layout
from te_jax._src.permute.plan import Plan
from te_jax._src.permute.primitives import gather_rows, sort_slots, sum_slots


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Handle:
    """What `combine` needs to undo a `dispatch`: a pytree of this rank's arrays.

    Attributes:
      needed: int32 scalar. The slots that all ranks routed to this one.
      dropped: int32 scalar. Those of them that did not fit in the capacity.
    """

    needed: jax.Array
    dropped: jax.Array
    _itinerary: Itinerary
    _order: Plan
    _layout: Layout = dataclasses.field(metadata={"static": True})


def dispatch(
    x: ArrayLike,
    expert_ids: ArrayLike,
    num_experts: int,
    *,
    axis_name: Hashable,
    capacity: int | None = None,
) -> tuple[jax.Array, jax.Array, Handle]:
    """Gives each rank a row for every slot that names one of its experts. Call it in `shard_map`.

    Args:
      x: [T, H], this rank's tokens, of any floating dtype.
      expert_ids: [T, k] integers. An id outside [0, E) marks an unused slot.
      num_experts: E. Rank r owns experts [r * E / ranks, (r + 1) * E / ranks).
      axis_name: The mesh axis, or a tuple of them, over which the experts are split.
      capacity: The slots that a rank keeps, in (source rank, token, slot) order; it drops the rest.
        None is ranks * T * k, which drops nothing.

    Returns:
      rows: [capacity, H], sorted by local expert and then in that order. Those past the last
        group are zero.
      group_sizes: [E / ranks] int32.
      handle: For `combine`; `handle.needed` and `handle.dropped` count this rank's slots.
    """
    call = Call.here("dispatch")
    x = _as_any_float("x", x, "T H")
    expert_ids = checks.as_expert_ids(expert_ids, (len(x),), num_experts, call)
    if capacity is not None:
        checks.check_integer("capacity", capacity, 1, checks.MAX_ROWS)
    _check_axes(axis_name)

    layout = make_layout(expert_ids, num_experts, axis_name, capacity, drops=True)
    delivery = deliver(x, expert_ids, None, layout, call)
    order = sort_slots(delivery.expert_ids, layout.experts_per_rank, call=call)
    order = order.window(0, capacity or layout.worst_case)
    rows = gather_rows(_summable(delivery.x), order, call=call).astype(x.dtype)
    handle = Handle(delivery.needed, delivery.dropped, delivery.itinerary, order, layout)
    return rows, order.group_sizes, handle


def combine(rows: ArrayLike, handle: Handle, weights: ArrayLike | None = None) -> jax.Array:
    """Returns each token's rows to its rank and sums them. Unused and dropped slots add nothing.

    Args:
      rows: [capacity, N], in the order of `dispatch`'s; the width and floating dtype are free.
      handle: From `dispatch`.
      weights: [T, k], this rank's weight for each slot of its own tokens. None is all ones.

    Returns:
      [T, N] in the dtype of `rows`.
    """
    call = Call.here("combine")
    if not isinstance(handle, Handle):
        raise TypeError(f"handle must come from dispatch; got {type(handle).__name__}.")
    layout, itinerary = handle._layout, handle._itinerary
    _check_axes(layout.axis_name)
    rows = _as_any_float("rows", rows, "capacity N", capacity=len(handle._order.row_slots))
    if weights is not None:
        weights = _as_any_float("weights", weights, "T k", T=layout.tokens, k=layout.top_k)
        (weights,) = primitives.send(itinerary, _summable(weights), layout=layout, call=call)
    # Summing before the way back sends one row for each token and rank, and not one for each slot.
    sums = sum_slots(_summable(rows), handle._order, weights, call=call)
    (y,) = primitives.collect(itinerary, sums, layout=layout, call=call)
    return y.astype(rows.dtype)


def _as_any_float(name: str, value: ArrayLike, dims: str, **sizes: int) -> jax.Array:
    array = checks.as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating) or jnp.finfo(array.dtype).bits < 8:
        raise TypeError(f"{name} must be floating-point, of 8 bits or more; got {array.dtype}.")
    checks.check_shape(name, array, dims, **sizes)
    return array


def _summable(x: jax.Array) -> jax.Array:
    """Floats of 8 bits as bfloat16, which holds them exactly."""
    return x.astype(jnp.bfloat16) if x.dtype.itemsize == 1 else x


def _check_axes(axis_name: Hashable) -> None:
    known = jax.sharding.get_abstract_mesh().manual_axes
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not names or any(name not in known for name in names):
        raise ValueError(
            f"axis_name must name axes of an enclosing shard_map, which here are {list(known)}; "
            f"got {axis_name!r}."
        )
