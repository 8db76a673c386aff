"""Routing in plain JAX: the definition that the kernels follow."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from te_jax._src.core.arrays import count_ids, sum_in_order
from te_jax._src.router.config import RouterConfig
from te_jax._src.router.scores import SCORES, Score

# A smaller sum of scores may have lost terms to underflow, so it counts as zero.
_LEAST_GROUP_SCORE = 1e-30
_CLOSED = jnp.iinfo(jnp.int32).min + 1


class Sums(NamedTuple):
    """Sums over real tokens. Unlike the losses, they add up across devices."""

    counts: jax.Array  # [..., E] int32
    shares: jax.Array  # [..., E] float32: scores, normalised over the experts
    squared_lse: jax.Array  # [...] float32: the squared log-sum-exp of the logits


def without_masked(array: jax.Array, mask: jax.Array | None) -> jax.Array:
    """`array` [..., W] with zeros for the tokens that `mask` [...] leaves out."""
    return array if mask is None else jnp.where(mask[..., None], array, 0)


def _order_keys(values: jax.Array) -> jax.Array:
    """Integers in the order of `values`. NaN ranks first, so that it shows in the weights."""
    magnitude = lax.bitcast_convert_type(jnp.abs(values), jnp.int32)
    keys = jnp.where(values < 0, -magnitude, magnitude)
    return jnp.where(jnp.isnan(values), jnp.iinfo(jnp.int32).max, keys)


def _best(count: int, *keys: jax.Array) -> jax.Array:
    """Where the `count` greatest of the last axis lie. Ties go by the next key, then the index."""
    index = lax.broadcasted_iota(jnp.int32, keys[0].shape, keys[0].ndim - 1)
    return lax.sort([*(-key for key in keys), index], num_keys=len(keys))[-1][..., :count]


def _log_sum(logs: jax.Array) -> jax.Array:
    """The log-sum-exp of a short last axis. Unlike JAX's, it keeps a tiny term beside a 1."""
    return functools.reduce(jnp.logaddexp, jnp.unstack(logs, axis=-1))


def _open_experts(
    logits: jax.Array, merits: jax.Array, keys: list[jax.Array], router: RouterConfig
) -> jax.Array:
    """[T, E]: whether an expert's group is among the token's best."""
    tokens, num_experts = logits.shape
    shape = tokens, router.num_groups, num_experts // router.num_groups
    leaders = _best(router.top_per_group, *(key.reshape(shape) for key in keys))
    merits, logits = (jnp.take_along_axis(a.reshape(shape), leaders, 2) for a in (merits, logits))
    score, total = SCORES[router.score], merits.sum(-1)
    total = jnp.where(jnp.abs(total) < _LEAST_GROUP_SCORE, 0, total)
    # The log of the scores' sum, or of its odds, settles ties that rounding has made.
    closer = _log_sum(score.log(logits))
    if score.log_complement:
        closer -= _log_sum(score.log_complement(logits))
    places = jnp.argsort(_best(router.num_groups, _order_keys(total), _order_keys(closer)))
    return jnp.repeat(places < router.top_groups, shape[2], axis=1)


def _select(logits: jax.Array, bias: jax.Array | None, router: RouterConfig) -> jax.Array:
    if bias is None and not router.limits_groups:
        # Logits are in the scores' order, and stay distinct where scores saturate.
        return lax.top_k(_order_keys(logits), router.top_k)[1]
    bias = jnp.zeros_like(logits) if bias is None else jnp.broadcast_to(bias, logits.shape)
    merits = SCORES[router.score].function(logits) + bias
    keys = [_order_keys(values) for values in (merits, bias, logits)]
    if router.limits_groups:
        keys[0] = jnp.where(_open_experts(logits, merits, keys, router), keys[0], _CLOSED)
    return _best(router.top_k, *keys)


def route(
    logits: jax.Array, bias: jax.Array | None, mask: jax.Array | None, router: RouterConfig
) -> tuple[jax.Array, jax.Array]:
    """Expert ids [T, k] and weights [T, k] from logits [T, E], bias [E] and mask [T]."""
    logits = without_masked(logits, mask)
    chosen = _select(logits, bias, router)
    ids, weights = weigh(logits, chosen, mask, router)
    # A NaN that steered the choice must not pass unseen, even if its own expert was left out.
    merits = SCORES[router.score].function(logits) + (0 if bias is None else bias)
    merits = without_masked(jnp.take_along_axis(merits, chosen, axis=1), mask)
    return ids, jnp.where(jnp.isnan(merits), merits, weights)


def weigh(
    logits: jax.Array,
    ids: jax.Array,
    mask: jax.Array | None,
    router: RouterConfig,
    *,
    in_order: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`ids` [T, k] with -1 in the slots that are unused or masked, and their weights.

    With `in_order`, the order of a sum's terms does not depend on T.
    """
    score, used = SCORES[router.score], (ids >= 0) & (ids < logits.shape[1])
    used = used if mask is None else used & mask[:, None]
    logits, places = without_masked(logits, mask), jnp.where(used, ids, 0)
    shares = functools.partial(_shares_in_order, score) if in_order else score.shares
    if router.normalize:
        weights = shares(jnp.take_along_axis(logits, places, axis=1), where=used)
    else:
        function = shares if score.sums_to_one else score.function
        weights = jnp.take_along_axis(function(logits), places, axis=1)
    return jnp.where(used, ids, -1), jnp.where(used, weights * router.scale, 0)


def _shares_in_order(score: Score, logits: jax.Array, where: Any = True) -> jax.Array:
    logs = jnp.where(where, score.log(logits), -jnp.inf)
    scores = jnp.exp(logs - logs.max(-1, keepdims=True))
    return scores / sum_in_order(scores.T)[:, None]


def sums(
    logits: jax.Array, ids: jax.Array, mask: jax.Array | None, router: RouterConfig, kept: int = 0
) -> Sums:
    """The sums over all leading axes of logits [..., E] and ids [..., k] but the first `kept`."""
    logits, summed = without_masked(logits, mask), tuple(range(kept, logits.ndim - 1))
    count = functools.partial(count_ids, num_experts=logits.shape[-1])
    for _ in range(kept):
        count = jax.vmap(count)
    squared_lse = jnp.square(jax.nn.logsumexp(logits, axis=-1, keepdims=True))
    return Sums(
        count(ids),
        without_masked(SCORES[router.score].shares(logits), mask).sum(summed),
        without_masked(squared_lse, mask).sum((*summed, -1)),
    )
