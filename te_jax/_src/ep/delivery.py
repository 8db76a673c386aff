"""Takes each token once to every rank that owns one of its experts."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_jax._src.core import checks
from te_jax._src.core.call import Call
from te_jax._src.core.remat import RECEIVED_NAME, ROUTING_NAME
from te_jax._src.ep import primitives
from te_jax._src.ep.layout import Itinerary, Layout
from te_jax._src.formats.quantized import QuantizedRows
from te_jax._src.formats.recipes import Format


class Delivery(NamedTuple):
    """What a rank received, as N rows in (source rank, token) order.

    Some rows hold no token. All their slots are unused, and their x and weights may be anything.
    """

    x: jax.Array  # [N, H]
    rounded: QuantizedRows | None  # What travelled, if it was rounded; `x` is then its value
    expert_ids: jax.Array  # [N, k], among this rank's experts; -1 in other ranks' slots
    weights: Any  # [N, k], or None if none were sent
    needed: jax.Array  # The slots routed to this rank
    dropped: jax.Array  # Those of them that stayed behind
    itinerary: Itinerary
    layout: Layout


def experts_per_rank(num_experts: int, ranks: int, axis_name: Hashable) -> int:
    if num_experts % ranks:
        raise ValueError(
            f"num_experts must be a multiple of the {ranks} ranks on the axis {axis_name!r}; "
            f"got {num_experts}."
        )
    return num_experts // ranks


def make_layout(
    expert_ids: jax.Array, num_experts: int, axis_name: Hashable, capacity: int | None, drops: bool
) -> Layout:
    """The layout for `expert_ids` [T, k]. A `capacity` of None is the worst case."""
    ranks = jax.lax.axis_size(axis_name)
    tokens, top_k = expert_ids.shape
    worst_case = ranks * tokens * top_k
    checks.check_limit("slots on all ranks together", worst_case, checks.MAX_ROWS)
    return Layout(
        axis_name=axis_name,
        ranks=ranks,
        mesh_size=jax.sharding.get_abstract_mesh().size,
        experts_per_rank=experts_per_rank(num_experts, ranks, axis_name),
        tokens=tokens,
        top_k=top_k,
        capacity=worst_case if capacity is None else min(capacity, worst_case),
        drops=drops,
    )


def deliver(
    x: jax.Array,
    expert_ids: jax.Array,
    weights: jax.Array | None,
    layout: Layout,
    call: Call,
    wire: Format | None = None,
) -> Delivery:
    """Sends `x` [T, H] with its `expert_ids` and, if given, its `weights`, both [T, k]."""
    planned = primitives.plan(expert_ids, layout, call)
    itinerary, slots, needed = call.named(planned, ROUTING_NAME)
    send = functools.partial(primitives.send, layout=layout, call=call)
    if weights is not None:
        # float32 holds every id exactly, so ids and weights can share one collective.
        slots = jnp.concatenate([slots.astype(weights.dtype), weights], axis=1)

    rounded = None
    if wire:
        rows = wire.quantize_rows(jax.lax.stop_gradient(x), call=call)
        values, scales, slots = call.named(
            send(itinerary, rows.values, rows.scales.T, slots), RECEIVED_NAME
        )
        rounded = QuantizedRows(values, scales.T)
        x = _as_if_sent(send, itinerary, x, rounded.dequantize_like(x))
    else:
        x, slots = call.named(send(itinerary, x, slots), RECEIVED_NAME)

    ids, weights = (slots, None) if weights is None else jnp.split(slots, 2, axis=1)
    ids = jnp.where(primitives.arrived(itinerary, layout)[:, None], ids, -1).astype(jnp.int32)
    ids -= jax.lax.axis_index(layout.axis_name) * layout.experts_per_rank
    ids = jnp.where((ids >= 0) & (ids < layout.experts_per_rank), ids, -1)
    dropped = jnp.maximum(needed - layout.max_slots, 0)
    return Delivery(x, rounded, ids, weights, needed, dropped, itinerary, layout)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_if_sent(
    send: Callable[..., Any], itinerary: Itinerary, x: jax.Array, rows: jax.Array
) -> jax.Array:
    """`rows`, with the derivative of sending `x`: a gradient goes straight through rounding."""
    return rows


@_as_if_sent.defjvp
def _as_if_sent_jvp(send: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    itinerary, _, rows = primals
    return rows, send(itinerary, tangents[1])[0]
