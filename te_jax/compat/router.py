"""Top-k routing with dense results, and the load-balancing loss."""

import dataclasses
import enum
from typing import TypeVar

import jax
import jax.numpy as jnp

import te_jax as te
from te_jax._src.base.checks import check_shape

__all__ = [
    "RoutingMapFormat",
    "ScoreFunction",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]

Choice = TypeVar("Choice", bound=enum.IntEnum)


class ScoreFunction(enum.IntEnum):
    SIGMOID = 0
    SOFTMAX = 1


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
    expert_bias: jax.Array | None,
) -> te.RouterConfig:
    """Translates TransformerEngine's routing arguments."""
    if _parse("score_function", score_function, ScoreFunction) is ScoreFunction.SIGMOID:
        config = te.RouterConfig(top_k=topk, score="sigmoid", normalize=topk > 1)
    elif expert_bias is not None:
        raise ValueError("expert_bias needs score_function='sigmoid'; got 'softmax'.")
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


def _close_worst_groups(logits: jax.Array, config: te.RouterConfig) -> jax.Array:
    grouped = logits.reshape(len(logits), config.num_groups, -1)
    group_scores = jax.lax.top_k(grouped.astype(jnp.float32), config.top_per_group)[0].sum(-1)
    best = jax.lax.top_k(group_scores, config.top_groups)[1]
    is_open = (best[..., None] == jnp.arange(config.num_groups)).any(axis=1)
    return jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(logits.shape)


def fused_topk_with_score_function(
    logits: jax.Array,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int = -1,
    group_topk: int = -1,
    scaling_factor: float = 1.0,
    score_function: str | ScoreFunction = ScoreFunction.SOFTMAX,
    expert_bias: jax.Array | None = None,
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
    rows = logits.reshape(-1, logits.shape[-1])
    if ranks_groups_by_logits(config):
        rows = _close_worst_groups(rows, config)
    routing = te.route(rows, config, selection_bias=expert_bias)

    chosen = routing.expert_ids[..., None] == jnp.arange(logits.shape[-1])  # [T,k,E]
    if compute_aux_scores:
        wide = rows.astype(jnp.float32)
        scores = jax.nn.softmax(jax.nn.log_sigmoid(wide) if config.score == "sigmoid" else wide)
    else:
        scores = jnp.where(chosen, routing.weights[..., None], 0).sum(axis=1)
    routing_map = chosen.any(axis=1).reshape(logits.shape)
    if map_format is RoutingMapFormat.BITMAP_U8:
        routing_map = jnp.packbits(routing_map, axis=-1, bitorder="little")
    return scores.astype(logits.dtype).reshape(logits.shape), routing_map


def fused_moe_aux_loss(
    probs: jax.Array, tokens_per_expert: jax.Array, topk: int, coeff: float
) -> jax.Array:
    """The balance loss of scores [T,E] and counts [E]: `coeff / topk` times `te_jax.route`'s."""
    tokens, experts = check_shape("probs", probs, "T E")
    check_shape("tokens_per_expert", tokens_per_expert, "E", E=experts)
    shares = tokens_per_expert.astype(jnp.float32) / tokens
    balance = experts * jnp.sum(probs.mean(axis=0, dtype=jnp.float32) * shares)
    return (coeff / topk * balance).astype(probs.dtype)
