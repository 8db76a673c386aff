"""TransformerEngine's prepare, dispatch and combine, on `te_jax.ep`.

A rank's `handle_mem` is the bytes of two int32 for each of its slots: the expert, and the row of
the receiver's aligned buffer. A slot whose row lies past the capacity is never sent.
"""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

import te_jax as te
from te_jax.compat import _alignment
from te_jax.compat._ranks import Ranks

HANDLE_BYTES_PER_SLOT = 8


@dataclasses.dataclass(frozen=True)
class Exchange:
    """What is static about one layer's exchange."""

    ranks: Ranks
    num_experts: int
    top_k: int
    alignment: int
    capacity: int


def _read_handle(handle_mem: jax.Array, exchange: Exchange) -> tuple[jax.Array, jax.Array]:
    """The experts and the rows [T,k] in one rank's handle."""
    slots = handle_mem.reshape(2, -1, exchange.top_k, 4)
    experts, rows = jax.lax.bitcast_convert_type(slots, jnp.int32)
    return experts, rows


def _sent_ids(handle_mem: jax.Array, exchange: Exchange) -> jax.Array:
    experts, rows = _read_handle(handle_mem, exchange)
    return jnp.where(rows < exchange.capacity, experts, -1)


def _send(x: jax.Array, ids: jax.Array, exchange: Exchange) -> tuple[jax.Array, jax.Array, Any]:
    return te.ep.dispatch(
        x, ids, exchange.num_experts, axis_name=exchange.ranks.ep_axis, capacity=exchange.capacity
    )


@functools.partial(jax.jit, static_argnames="exchange")
def prepare(topk_idx: jax.Array, exchange: Exchange) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each rank's aligned rows for its experts, the rows it would need, and its handle."""
    ranks, num_experts = exchange.ranks, exchange.num_experts

    def on_rank(topk_idx: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        ids = topk_idx.reshape(-1)
        used = (ids >= 0) & (ids < num_experts)
        ids = jnp.where(used, ids, num_experts)
        counts = jnp.bincount(ids, length=num_experts).astype(jnp.int32)
        all_counts = jax.lax.all_gather(counts, ranks.ep_axis)  # [senders,E]
        rank = jax.lax.axis_index(ranks.ep_axis)

        # An expert's rows are ordered by sender, then by slot.
        sizes = _alignment.round_up(all_counts.sum(0, jnp.int32), exchange.alignment)
        sizes = sizes.reshape(ranks.ep_size, -1)  # [receivers,local experts]
        first_row = _alignment.starts(sizes).reshape(-1) + _alignment.starts(all_counts.T)[:, rank]
        place_when_sorted = jnp.argsort(jnp.argsort(ids)).astype(jnp.int32)
        rows = (first_row - _alignment.starts(counts))[ids] + place_when_sorted
        slots = jnp.where(used, jnp.stack([ids, rows]), -1)

        wanted = sizes[rank]
        kept = _alignment.cut(wanted, exchange.capacity)
        handle_mem = jax.lax.bitcast_convert_type(slots, jnp.uint8).reshape(1, -1)
        return kept[None], wanted.sum(dtype=jnp.int32).reshape(1, 1), handle_mem

    return ranks.map(on_rank, topk_idx)


@functools.partial(jax.jit, static_argnames="exchange")
def dispatch(
    handle_mem: jax.Array, tokens: jax.Array, weights: jax.Array, exchange: Exchange
) -> tuple[jax.Array, jax.Array]:
    """Each rank's aligned rows [ranks,capacity,H] and their weights [ranks,capacity]."""

    def on_rank(
        handle_mem: jax.Array, tokens: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        ids = _sent_ids(handle_mem, exchange)
        rows, sizes, _ = _send(tokens.reshape(len(ids), tokens.shape[-1]), ids, exchange)
        # Each slot's weight travels as a token of its own, so it lands in the slot's row.
        row_weights, _, _ = _send(weights.reshape(-1, 1), ids.reshape(-1, 1), exchange)
        return (
            _alignment.align(rows, sizes, exchange.alignment)[None],
            _alignment.align(row_weights[:, 0], sizes, exchange.alignment)[None],
        )

    return exchange.ranks.map(on_rank, handle_mem, tokens, weights.astype(jnp.float32))


@functools.partial(jax.jit, static_argnames=("leading", "exchange"))
def combine(
    handle_mem: jax.Array, rows: jax.Array, leading: tuple[int, ...], exchange: Exchange
) -> jax.Array:
    """The sum [*leading,H] of each token's rows."""
    hidden = rows.shape[-1]

    def on_rank(handle_mem: jax.Array, rows: jax.Array) -> jax.Array:
        ids = _sent_ids(handle_mem, exchange)
        # Only the plan of this dispatch is used, so its exchange is compiled away.
        _, sizes, handle = _send(jnp.zeros_like(rows, shape=(len(ids), hidden)), ids, exchange)
        tokens = te.ep.combine(_alignment.pack(rows[0], sizes, exchange.alignment), handle)
        return tokens.reshape(leading[0] // exchange.ranks.count, *leading[1:], hidden)

    return exchange.ranks.map(on_rank, handle_mem, rows)


@functools.partial(jax.jit, static_argnames="exchange")
def refuse_overflow(handle_mem: jax.Array, exchange: Exchange) -> jax.Array:
    """The same handle, whose use raises at run time if a slot does not fit."""

    def refuse(needed: jax.Array) -> NoReturn:
        raise RuntimeError(
            f"A rank needs {needed} rows, but recv_capacity_per_rank is {exchange.capacity}. Raise "
            "it, bootstrap with drop_on_overflow=True, or use te_jax.moe, which never overflows."
        )

    def on_rank(handle_mem: jax.Array) -> jax.Array:
        _, rows = _read_handle(handle_mem, exchange)
        # Every rank raises, or the others would wait for it in the exchange.
        needed = jax.lax.pmax(rows.max(initial=-1), exchange.ranks.axes) + 1
        zero = jnp.zeros((), handle_mem.dtype)
        return handle_mem + jax.lax.cond(
            needed > exchange.capacity,
            lambda: jax.pure_callback(refuse, zero, needed),
            lambda: zero,
        )

    return exchange.ranks.map(on_rank, handle_mem)
