"""Routing, sorting and row movement in plain JAX: the definition that the kernels follow."""

import jax
import jax.numpy as jnp
from jax import lax

from te_jax._src.base.activations import widen
from te_jax._src.base.router import RouterConfig, RouterSums

# Keeps a token whose sigmoid scores all underflow from dividing by zero.
SIGMOID_EPSILON = 1e-20

_CLOSED = jnp.iinfo(jnp.int32).min


def take(array: jax.Array, index: jax.Array) -> jax.Array:
    """`array[index]`, with zeros where the index is out of range."""
    if array.shape[0] == 0:
        return jnp.zeros_like(array, shape=index.shape + array.shape[1:])
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _order_keys(values: jax.Array) -> jax.Array:
    """Integers in the order of `values`. NaN ranks first, so that it shows in the weights."""
    values = jnp.where(jnp.isnan(values), jnp.inf, values)
    magnitude = lax.bitcast_convert_type(jnp.abs(values), jnp.int32)
    return jnp.where(values < 0, -magnitude, magnitude)


def _scores(logits: jax.Array, router: RouterConfig) -> jax.Array:
    return jax.nn.softmax(logits) if router.score == "softmax" else jax.nn.sigmoid(logits)


def _select(logits: jax.Array, bias: jax.Array | None, router: RouterConfig) -> jax.Array:
    if bias is None and not router.limits_groups:
        # Logits are in the scores' order, and stay distinct where scores saturate.
        return lax.top_k(_order_keys(logits), router.top_k)[1]
    values = _scores(logits, router) + (0 if bias is None else bias)
    keys = _order_keys(values)
    if router.limits_groups:
        tokens, num_experts = logits.shape
        group_size = num_experts // router.num_groups
        grouped = jnp.where(jnp.isnan(values), jnp.inf, values)
        grouped = grouped.reshape(tokens, router.num_groups, group_size)
        group_scores = lax.top_k(grouped, router.top_per_group)[0].sum(-1)
        best = lax.top_k(_order_keys(group_scores), router.top_groups)[1]
        is_open = (best[..., None] == jnp.arange(num_experts) // group_size).any(1)
        keys = jnp.where(is_open, keys, _CLOSED)
    return lax.top_k(keys, router.top_k)[1]


def _normalize(scores: jax.Array) -> jax.Array:
    return scores / (scores.sum(-1, keepdims=True) + SIGMOID_EPSILON)


def probability_sums(logits: jax.Array, real: jax.Array, router: RouterConfig) -> jax.Array:
    """Each expert's normalised score summed over the tokens where `real` [T, 1] holds."""
    scores = _scores(jnp.where(real, logits, 0), router)
    return jnp.where(real, scores if router.score == "softmax" else _normalize(scores), 0).sum(0)


def squared_lse_sum(logits: jax.Array, real: jax.Array) -> jax.Array:
    """The squared log-sum-exp summed over the tokens where `real` [T, 1] holds."""
    lse = jax.nn.logsumexp(jnp.where(real, logits, 0), axis=-1, keepdims=True)
    return jnp.where(real, jnp.square(lse), 0).sum()


def route(
    logits: jax.Array, bias: jax.Array | None, mask: jax.Array | None, router: RouterConfig
) -> tuple[jax.Array, jax.Array, RouterSums]:
    """Expert ids [T, k], weights [T, k] and sums from logits [T, E], bias [E] and mask [T]."""
    real = jnp.ones((logits.shape[0], 1), bool) if mask is None else mask[:, None]
    logits = jnp.where(real, logits, 0)
    ids = _select(logits, bias, router)
    if router.score == "softmax" and router.normalize:
        weights = jax.nn.softmax(jnp.take_along_axis(logits, ids, axis=1))
    else:
        weights = jnp.take_along_axis(_scores(logits, router), ids, axis=1)
        weights = _normalize(weights) if router.normalize else weights
    ids = jnp.where(real, ids, -1)
    sums = RouterSums(
        _count(ids.ravel(), logits.shape[1]),
        probability_sums(logits, real, router),
        squared_lse_sum(logits, real),
    )
    return ids, jnp.where(real, weights * router.scale, 0), sums


def _count(ids: jax.Array, num_experts: int) -> jax.Array:
    counts = jnp.zeros_like(ids, shape=num_experts)
    return counts.at[ids].add(1, mode="drop", wrap_negative_indices=False)


def sort_slots(expert_ids: jax.Array, num_experts: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The fields of the `Plan` that sorts `expert_ids` [T, k] stably."""
    ids = expert_ids.ravel()
    used = (ids >= 0) & (ids < num_experts)
    slots = jnp.argsort(jnp.where(used, ids, num_experts), stable=True).astype(jnp.int32)
    rows = jnp.zeros_like(slots).at[slots].set(jnp.arange(ids.size, dtype=jnp.int32))
    slot_rows = jnp.where(used, rows, -1).reshape(expert_ids.shape)
    return _count(ids, num_experts), jnp.where(used[slots], slots, -1), slot_rows


def gather_rows(
    x: jax.Array, row_slots: jax.Array, weights: jax.Array | None, top_k: int
) -> jax.Array:
    """Each row's token of `x` [T, H], times its slot's weight: [R, H]."""
    rows = take(x, row_slots // top_k)
    if weights is None:
        return rows
    return (widen(rows) * take(weights.ravel(), row_slots)[:, None]).astype(x.dtype)


def sum_slots(
    rows: jax.Array, slot_rows: jax.Array, weights: jax.Array | None, initial: jax.Array | None
) -> jax.Array:
    """`initial` plus the weighted sum of each token's `rows` [R, H]: [T, H]."""
    terms = widen(take(rows, slot_rows))
    if weights is not None:
        terms *= jnp.where(slot_rows >= 0, weights, 0)[..., None]
    total = terms.sum(1)
    return (total if initial is None else total + widen(initial)).astype(rows.dtype)


def slot_dots(rows: jax.Array, x: jax.Array, slot_rows: jax.Array) -> jax.Array:
    """The dot product of each used slot's row with its token of `x`: [T, k]."""
    tokens = jnp.where(slot_rows[..., None] >= 0, widen(x)[:, None], 0)
    return (widen(take(rows, slot_rows)) * tokens).sum(-1)
