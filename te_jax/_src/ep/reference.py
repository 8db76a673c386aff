"""Expert parallelism's kernels in plain JAX: for other platforms, and the oracle in tests."""

import jax
import jax.numpy as jnp

from te_jax._src.ep.layout import Layout


def _owners(expert_ids: jax.Array, layout: Layout) -> jax.Array:
    """[T, k, ranks]: whether the rank owns the slot's expert."""
    return (expert_ids // layout.experts_per_rank)[..., None] == jnp.arange(layout.ranks)


def _sum_before(counts: jax.Array, axis: int) -> jax.Array:
    return jnp.cumsum(counts, axis, jnp.int32) - counts


def count(expert_ids: jax.Array, layout: Layout) -> jax.Array:
    """[ranks, runs, 2]: the tokens and slots that each run of tokens, here one, has for a rank."""
    owners = _owners(expert_ids, layout)
    loads = jnp.stack([owners.any(1).sum(0), owners.sum((0, 1))], axis=1)
    return loads[:, None].astype(jnp.int32)


def plan(
    expert_ids: jax.Array, own_loads: jax.Array, loads: jax.Array, rank: jax.Array, layout: Layout
) -> list[jax.Array]:
    """An `Itinerary`'s fields, the kept ids and the needed slots.

    `own_loads` is this rank's `count`, and `loads` has every rank's, summed over the runs.
    """
    tokens, slots = loads[..., 0], loads[..., 1]
    room = jnp.maximum(layout.max_slots - _sum_before(slots, 0), 0)
    sizes = jnp.minimum(tokens, room)
    extents = jnp.full_like(sizes, layout.tokens) if layout.strided else sizes
    at_sender, at_receiver = _sum_before(extents, 1), _sum_before(extents, 0)
    sent = jnp.stack([at_sender, sizes, at_receiver])[:, rank]
    received = jnp.stack([at_receiver, sizes, at_sender])[:, :, rank]

    owners = _owners(expert_ids, layout)
    tokens_before = _sum_before(owners.any(1, keepdims=True), 0)
    slots_before = _sum_before(owners.reshape(-1, layout.ranks), 0).reshape(owners.shape)
    travels = owners & (_sum_before(owners, 1) == 0) & (tokens_before < sizes[rank])
    rows = jnp.where(travels, at_sender[rank] + tokens_before, -1)
    rows = rows.max(1 if layout.ranks < layout.top_k else 2)
    kept_ids = jnp.where((owners & (slots_before < room[rank])).any(-1), expert_ids, -1)
    return [rows, sent, received, sizes, kept_ids, slots[:, rank].sum(dtype=jnp.int32)]


def pack(
    x: jax.Array,
    targets: jax.Array,
    rows: int,
    *,
    sources: jax.Array | None = None,
    into: jax.Array | None = None,
) -> jax.Array:
    """[rows, W] whose row `targets[i, j]` is `x[sources[i]]`; -1 in either skips the copy.

    The other rows are those of `into`. Without it they may hold anything.
    """
    if sources is not None:
        x, targets = x[sources], jnp.where(sources[:, None] < 0, -1, targets)
    into = jnp.zeros((rows, x.shape[1]), x.dtype) if into is None else into
    return into.at[targets].set(x[:, None], mode="drop", wrap_negative_indices=False)


def unpack(packed: jax.Array, rows: jax.Array) -> jax.Array:
    """[T, W]: the sum of `packed[rows[t, j]]` over j, without the -1s."""
    parts = packed.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return parts.sum(1, jnp.promote_types(packed.dtype, jnp.float32)).astype(packed.dtype)
