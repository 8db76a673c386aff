"""Choosing each token's experts."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from te_jax._src.core import checks
from te_jax._src.core.call import Call
from te_jax._src.core.derivatives import collective
from te_jax._src.core.meshes import Axes
from te_jax._src.router.config import RouterConfig, check_router
from te_jax._src.router.primitives import Operands, choose_experts
from te_jax._src.router.reference import Sums


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """What `route` decided.

    Attributes:
      expert_ids: [..., k] int32, best first; -1 for a masked token.
      weights: [..., k] float32; 0 for a masked token.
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
    expert_ids: ArrayLike | None = None,
) -> Routing:
    """Chooses and weighs `router.top_k` distinct experts for each token, in float32.

    Args:
      logits: [..., E], with any leading axes for the tokens.
      router: How to score and choose. Ties go to the lower id.
      selection_bias: [E], added to the scores for choosing but not for weighing. No gradient.
      mask: [...] bool, True for real tokens. The others are left out of everything.
      expert_ids: [..., k] integers that replace the choice. The weights are the scores at these
        ids, normalised and scaled as usual. An id outside [0, E) marks an unused slot.
    """
    call = Call.here("route")
    logits = checks.as_float("logits", logits)
    if logits.ndim == 0:
        raise ValueError("logits must have shape [..., E]; got [].")
    tokens, num_experts = logits.shape[:-1], logits.shape[-1]
    checks.check_integer("the number of experts in logits", num_experts, 1, checks.MAX_GROUPS)
    check_router(router, num_experts)
    slots = math.prod(tokens) * router.top_k
    checks.check_limit("slots (tokens times top_k)", slots, checks.MAX_ROWS)
    if selection_bias is not None:
        selection_bias = checks.as_float("selection_bias", selection_bias)
        checks.check_shape("selection_bias", selection_bias, "E", E=num_experts)
    if expert_ids is not None:
        expert_ids = checks.as_expert_ids(expert_ids, tokens, num_experts, call, router.top_k)
    operands = Operands(logits, selection_bias, checks.as_mask(mask, tokens), expert_ids)
    return route_checked(operands, router, call)


def route_checked(
    operands: Operands,
    router: RouterConfig,
    call: Call,
    token_axes: Sequence[Axes] = (),
    *,
    per_sequence: bool = False,
    chosen: tuple[jax.Array, jax.Array, Sums] | None = None,
) -> Routing:
    """`route` on checked arguments.

    Args:
      operands: Those of one device.
      router: As in `route`.
      call: The caller's.
      token_axes: The mesh axes that split each leading axis. Counts and losses cover them too.
      per_sequence: Whether the balance loss is the mean of those along the last leading axis.
      chosen: What `choose` gives for the operands, if that is known.
    """
    logits, _, mask, given_ids = operands
    leading, kept = logits.ndim - 1, kept_axes(logits, per_sequence)
    ids, weights, sums = chosen or choose(operands, router, call, per_sequence)

    def total(array: jax.Array, dims: range) -> jax.Array:
        """Sums over `dims` of the leading axes, and over the devices that split those."""
        return _over_devices(
            array.sum(tuple(dims), array.dtype), token_axes[dims.start : dims.stop]
        )

    # From here on there is an entry for each sequence, or one for all the tokens.
    counts, shares, squared_lse = (_over_devices(part, token_axes[kept:]) for part in sums)
    if given_ids is None:
        tokens = counts.sum(-1, jnp.int32) // router.top_k
    else:
        real = jnp.ones_like(ids[..., 0]) if mask is None else mask.astype(jnp.int32)
        tokens = total(real, range(kept, leading))
    divisor = jnp.maximum(tokens, 1).astype(jnp.float32)[..., None]
    losses = logits.shape[-1] * (counts.astype(jnp.float32) / divisor * (shares / divisor)).sum(-1)

    def mean(terms: jax.Array, count: jax.Array) -> jax.Array:
        count = total(count.astype(jnp.int32), range(kept))
        return total(terms, range(kept)) / jnp.maximum(count, 1).astype(jnp.float32)

    balance_loss = mean(losses, tokens > 0) if kept else losses
    return Routing(
        ids, weights, total(counts, range(kept)), balance_loss, mean(squared_lse, tokens)
    )


def choose(
    operands: Operands, router: RouterConfig, call: Call, per_sequence: bool
) -> tuple[jax.Array, jax.Array, Sums]:
    """One device's ids, weights and sums."""
    logits, bias, mask, given_ids = operands
    bias = None if bias is None else lax.stop_gradient(bias).astype(jnp.float32)
    operands = Operands(logits.astype(jnp.float32), bias, mask, given_ids)
    return choose_experts(operands, router, call, kept_axes(logits, per_sequence))


def kept_axes(logits: jax.Array, per_sequence: bool) -> int:
    """How many leading axes keep sums of their own."""
    return max(logits.ndim - 2, 0) if per_sequence else 0


def _over_devices(array: jax.Array, token_axes: Sequence[Axes]) -> jax.Array:
    axes: Any = sum(token_axes, ())
    return collective(functools.partial(lax.psum, axis_name=axes), array) if axes else array
