"""Top-k routing with dense results, and the load-balancing loss."""

import dataclasses
import enum
import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

import te_jax as te
from te_jax._src.core import checks
from te_jax._src.core.checks import check_integer
from te_jax._src.core.dtypes import widen
from te_jax._src.core.meshes import axes_of
from te_jax._src.router.config import check_router
from te_jax._src.router.scores import SCORES
from te_jax.compat import _missing
from te_jax.compat._tokens import as_rows, left_to_compiler, shape_as_rows

__all__ = [
    "RoutingMapFormat",
    "ScoreFunction",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]

__getattr__ = _missing.getattr_of(__name__)

Choice = TypeVar("Choice", bound=enum.IntEnum)


class ScoreFunction(enum.IntEnum):
    SIGMOID = 0
    SOFTMAX = 1
    SQRTSOFTPLUS = 2


class RoutingMapFormat(enum.IntEnum):
    """A routing map is bool [T,E], or uint8 [T,ceil(E/8)] with the lowest expert in the low bit."""

    BYTEMAP = 0
    BITMAP_U8 = 1


def _parse(name: str, value: str | int, choices: type[Choice]) -> Choice:
    try:
        return choices[value.upper()] if isinstance(value, str) else choices(value)
    except (KeyError, ValueError):
        names = " or ".join(repr(choice.name.lower()) for choice in choices)
        raise ValueError(f"{name} must be {names}; got {value!r}.") from None


def router_config(
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float,
    score_function: str | ScoreFunction,
    expert_bias: ArrayLike | None,
) -> te.RouterConfig:
    """Translates TransformerEngine's routing arguments."""
    check_integer("topk", topk, 1, checks.MAX_TOP_K)
    score = _parse("score_function", score_function, ScoreFunction).name.lower()
    if score != "softmax":
        config = te.RouterConfig(top_k=topk, score=score, normalize=int(topk) > 1)
    elif expert_bias is not None:
        raise ValueError(
            "expert_bias needs score_function='sigmoid' or 'sqrtsoftplus'; got 'softmax'."
        )
    else:
        config = te.RouterConfig(top_k=topk, normalize=not use_pre_softmax)
    config = dataclasses.replace(config, scale=scaling_factor)
    if group_topk is None or group_topk <= 0:
        return config
    if num_groups is None or num_groups <= 0 or topk % group_topk:
        raise ValueError(
            f"group_topk ({group_topk}) must divide topk ({topk}) and needs a positive num_groups; "
            f"got {num_groups}."
        )
    return dataclasses.replace(
        config, num_groups=num_groups, top_groups=group_topk, top_per_group=topk // group_topk
    )


def ranks_groups_by_logits(config: te.RouterConfig) -> bool:
    """With softmax after top-k, TransformerEngine adds up a group's logits, and te_jax scores."""
    softmax_last = config.score == "softmax" and config.normalize
    return softmax_last and config.limits_groups and config.top_per_group > 1


def _spread(values: jax.Array, ids: jax.Array, width: int) -> jax.Array:
    """[T,width], with each token's `values` [T,k] at its distinct `ids` and zeros elsewhere."""
    zeros = jnp.zeros(width, values.dtype)
    return jax.vmap(lambda v, i: zeros.at[i].set(v, unique_indices=True))(values, ids)


def _close_worst_groups(logits: jax.Array, config: te.RouterConfig) -> jax.Array:
    tokens, experts = logits.shape
    grouped = logits.reshape(tokens, config.num_groups, experts // config.num_groups)
    ranked = jax.lax.stop_gradient(grouped).astype(jnp.float32)
    group_scores = jax.lax.top_k(ranked, config.top_per_group)[0].sum(-1)
    best = jax.lax.top_k(group_scores, config.top_groups)[1]
    is_open = _spread(jnp.ones_like(best, bool), best, config.num_groups)
    # A NaN stays wherever it is, so that it shows in the token's weights.
    kept = is_open[..., None] | jnp.isnan(grouped)
    return jnp.where(kept, grouped, -jnp.inf).reshape(logits.shape)


@functools.partial(jax.jit, static_argnames="config")
def _rows_to_route(logits: jax.Array, config: te.RouterConfig) -> jax.Array:
    def flatten(logits: jax.Array) -> jax.Array:
        rows = as_rows(logits)
        return _close_worst_groups(rows, config) if ranks_groups_by_logits(config) else rows

    axes = sum(map(axes_of, jax.typeof(logits).sharding.spec[:-1]), ())
    return left_to_compiler(flatten, logits, specs=PartitionSpec(axes or None))


@functools.partial(jax.jit, static_argnames=("aux_score", "map_format"))
def _dense_results(
    logits: jax.Array, routing: te.Routing, aux_score: str | None, map_format: RoutingMapFormat
) -> tuple[jax.Array, jax.Array]:
    def spread(logits: jax.Array, ids: jax.Array, weights: jax.Array) -> tuple[jax.Array, ...]:
        if aux_score is None:
            scores = _spread(weights, ids, logits.shape[-1]).reshape(logits.shape)
        else:
            scores = SCORES[aux_score].shares(widen(logits))
        chosen = _spread(jnp.ones_like(ids, bool), ids, logits.shape[-1]).reshape(logits.shape)
        if map_format is RoutingMapFormat.BITMAP_U8:
            chosen = jnp.packbits(chosen, axis=-1, bitorder="little")
        return scores.astype(logits.dtype), chosen

    by_token = PartitionSpec(*jax.typeof(logits).sharding.spec[:-1])
    return left_to_compiler(spread, logits, routing.expert_ids, routing.weights, specs=by_token)


def fused_topk_with_score_function(
    logits: ArrayLike,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int = -1,
    group_topk: int = -1,
    scaling_factor: float = 1.0,
    score_function: str | ScoreFunction = ScoreFunction.SOFTMAX,
    expert_bias: ArrayLike | None = None,
    compute_aux_scores: bool = False,
    routing_map_format: str | RoutingMapFormat | int = RoutingMapFormat.BYTEMAP,
) -> tuple[jax.Array, jax.Array]:
    """Routes logits [T,E], giving weights [T,E] that are zero where unchosen, and the routing map.

    With `compute_aux_scores` the first result is every expert's normalised score, for
    `fused_moe_aux_loss`, and the bias, groups and scale are ignored.
    """
    map_format = _parse("routing_map_format", routing_map_format, RoutingMapFormat)
    if compute_aux_scores:
        expert_bias, group_topk, scaling_factor = None, -1, 1.0
    config = router_config(
        topk, use_pre_softmax, num_groups, group_topk, scaling_factor, score_function, expert_bias
    )
    logits = checks.as_float("logits", logits)
    _, experts = shape_as_rows("logits", logits, "T E")
    checks.check_limit("experts in logits", experts, checks.MAX_GROUPS)
    check_router(config, experts)
    rows = _rows_to_route(logits, config)
    if ranks_groups_by_logits(config):  # The groups are settled.
        config = dataclasses.replace(config, num_groups=1, top_groups=1)
    routing = te.route(rows, config, selection_bias=expert_bias)
    return _dense_results(logits, routing, config.score if compute_aux_scores else None, map_format)


def fused_moe_aux_loss(
    probs: ArrayLike, tokens_per_expert: ArrayLike, topk: int, coeff: float
) -> jax.Array:
    """The balance loss of scores [T,E] and counts [E]: `coeff / topk` times `te_jax.route`'s."""
    check_integer("topk", topk, 1)
    probs = checks.as_float("probs", probs)
    counts = checks.as_array("tokens_per_expert", tokens_per_expert)
    tokens, experts = checks.check_shape("probs", probs, "T E")
    checks.check_shape("tokens_per_expert", counts, "E", E=experts)
    tokens = jax.core.max_dim(tokens, 1)
    mean_probs = widen(probs).sum(axis=0) / tokens
    balance = experts * jnp.sum(mean_probs * (counts.astype(mean_probs.dtype) / tokens))
    return (jnp.asarray(coeff / topk, balance.dtype) * balance).astype(probs.dtype)
