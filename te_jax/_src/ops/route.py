"""Choosing each token's experts."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from te_jax._src.base import checks
from te_jax._src.base.call import Call
from te_jax._src.base.router import RouterConfig, check_integer, check_router
from te_jax._src.primitives.route import choose_experts

__all__ = ["RouterConfig", "Routing", "route", "update_selection_bias"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """What `route` decided.

    Attributes:
      expert_ids: [T, k] int32, best first; -1 for a masked token.
      weights: [T, k] float32; 0 for a masked token.
      counts: [E] int32, the slots that each expert received.
      balance_loss: E * sum(counts / tokens * mean probability), which is k when balanced.
      z_loss: The mean squared log-sum-exp of the logits.
    """

    expert_ids: jax.Array
    weights: jax.Array
    counts: jax.Array
    balance_loss: jax.Array
    z_loss: jax.Array


def route(
    logits: ArrayLike,
    router: RouterConfig,
    *,
    selection_bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Routing:
    """Chooses and weighs `router.top_k` distinct experts for each token, in float32.

    Args:
      logits: [T, E].
      router: How to score and choose. Ties go to the lower id.
      selection_bias: [E], added to the scores for choosing but not for weighing. No gradient.
      mask: [T] bool, True for real tokens. The others are left out of everything.
    """
    call = Call.here("route")
    logits = checks.as_float("logits", logits)
    tokens, num_experts = checks.check_shape("logits", logits, "T E")
    check_integer("the number of experts in logits", num_experts, 1, checks.MAX_GROUPS)
    check_router(router, num_experts)
    checks.check_limit("slots (tokens times top_k)", tokens * router.top_k, checks.MAX_ROWS)
    if selection_bias is not None:
        selection_bias = checks.as_float("selection_bias", selection_bias)
        checks.check_shape("selection_bias", selection_bias, "E", E=num_experts)
    return route_checked(logits, router, selection_bias, as_mask(mask, (tokens,)), call)


def route_checked(
    logits: jax.Array,
    router: RouterConfig,
    selection_bias: jax.Array | None,
    mask: jax.Array | None,
    call: Call,
    axis_names: tuple[Hashable, ...] = (),
) -> Routing:
    """`route` on checked arguments. Counts and losses cover the mesh axes `axis_names` too."""
    if selection_bias is not None:
        selection_bias = lax.stop_gradient(selection_bias).astype(jnp.float32)
    ids, weights, sums = choose_experts(
        logits.astype(jnp.float32), selection_bias, mask, router, call
    )
    counts, probabilities, squared_lse = lax.psum(sums, axis_names)
    load = counts.astype(jnp.float32)
    tokens = jnp.maximum(load.sum() / router.top_k, 1)
    balance_loss = logits.shape[1] * jnp.sum((load / tokens) * (probabilities / tokens))
    return Routing(ids, weights, counts, balance_loss, squared_lse / tokens)


def as_mask(mask: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """`mask` as an array, which must be boolean and have one entry a token."""
    if mask is None:
        return None
    array = checks.as_array("mask", mask)
    if array.dtype != bool:
        raise TypeError(f"mask must be boolean; got {array.dtype}.")
    if array.shape != shape:
        raise ValueError(
            f"mask must have one entry a token, shape {list(shape)}; got {list(array.shape)}."
        )
    return array


def update_selection_bias(
    selection_bias: ArrayLike, counts: ArrayLike, rate: ArrayLike
) -> jax.Array:
    """Raises the bias of experts below the mean load by `rate`, and lowers those above it.

    Args:
      selection_bias: [..., E]. Leading axes, such as stacked layers, are updated separately.
      counts: [..., E], the step's load summed over all devices.
      rate: A scalar; DeepSeek-V3 trains with 0.001.
    """
    bias = checks.as_float("selection_bias", selection_bias)
    load = checks.as_array("counts", counts).astype(jnp.float32)
    if bias.ndim == 0 or load.shape != bias.shape:
        raise ValueError(
            "selection_bias and counts must both have shape [..., E]; "
            f"got {list(bias.shape)} and {list(load.shape)}."
        )
    # Comparing with the sum is exact where a rounded mean would tip a balanced load.
    error = load.sum(-1, keepdims=True) - load * load.shape[-1]
    return (bias + rate * jnp.sign(error)).astype(bias.dtype)
