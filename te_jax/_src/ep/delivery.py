"""Takes each token once to every rank that owns one of its experts."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from te_jax._src.backends.ep_layout import Layout, Plan
from te_jax._src.base import checks
from te_jax._src.base.call import Call
from te_jax._src.base.plan import ROUTING_NAME
from te_jax._src.base.quantized import QuantizedRows
from te_jax._src.primitives import ep_exchange, fp8


class Delivery(NamedTuple):
    """What a rank received, as N rows in (source rank, token) order.

    Some rows hold no token. All their slots are unused, and their x and weights may be anything.
    """

    x: jax.Array  # [N, H]
    quantized: QuantizedRows | None  # What travelled, if it was FP8; `x` is then its value
    expert_ids: jax.Array  # [N, k], among this rank's experts; -1 in other ranks' slots
    weights: Any  # [N, k], or None if none were sent
    needed: jax.Array  # The slots routed to this rank
    dropped: jax.Array  # Those of them that stayed behind
    plan: Plan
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
    *,
    as_fp8: bool = False,
) -> Delivery:
    """Sends `x` [T, H] with its `expert_ids` and, if given, its `weights`, both [T, k]."""
    planned = ep_exchange.plan(expert_ids, layout, call)
    plan, slots, needed = checkpoint_name(planned, ROUTING_NAME)
    send = functools.partial(ep_exchange.send, layout=layout, call=call)
    if weights is not None:
        # float32 holds every id exactly, so ids and weights can share one collective.
        slots = jnp.concatenate([slots.astype(weights.dtype), weights], axis=1)

    quantized = None
    if as_fp8:
        rows = fp8.quantize_rows(x, call=call)
        values, scales, slots = send(plan, rows.values, rows.scales.T, slots)
        quantized = QuantizedRows(values, scales.T)
        x = _as_if_sent(send, plan, x, dequantize_like(quantized, x))
    else:
        x, slots = send(plan, x, slots)

    ids, weights = (slots, None) if weights is None else jnp.split(slots, 2, axis=1)
    ids = jnp.where(ep_exchange.arrived(plan, layout)[:, None], ids, -1).astype(jnp.int32)
    ids -= jax.lax.axis_index(layout.axis_name) * layout.experts_per_rank
    ids = jnp.where((ids >= 0) & (ids < layout.experts_per_rank), ids, -1)
    dropped = jnp.maximum(needed - layout.max_slots, 0)
    return Delivery(x, quantized, ids, weights, needed, dropped, plan, layout)


def dequantize_like(rows: QuantizedRows, like: jax.Array) -> jax.Array:
    """`rows` in the dtype and width of `like`."""
    return rows.dequantize(like.dtype)[:, : like.shape[1]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_if_sent(send: Callable[..., Any], plan: Plan, x: jax.Array, rows: jax.Array) -> jax.Array:
    """`rows`, with the derivative of sending `x`: a gradient goes straight through rounding."""
    return rows


@_as_if_sent.defjvp
def _as_if_sent_jvp(send: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    plan, _, rows = primals
    return rows, send(plan, tangents[1])[0]
