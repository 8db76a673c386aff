"""Moving tokens into expert order and back."""

import functools

import jax
import numpy as np
from jax.typing import ArrayLike

from te_jax._src.base import checks
from te_jax._src.base.call import Call
from te_jax._src.base.plan import Plan
from te_jax._src.base.router import check_integer
from te_jax._src.primitives.permute import gather_rows, sort_slots, sum_slots


def permute(
    x: ArrayLike, expert_ids: ArrayLike, num_experts: int
) -> tuple[jax.Array, jax.Array, Plan]:
    """Copies each token once for each of its slots, sorted by expert and then by token and slot.

    Args:
      x: [T, H].
      expert_ids: [T, k] integers. An id outside [0, num_experts) marks an unused slot.
      num_experts: E.

    Returns:
      The rows [T * k, H], which are zero past the last group; the group sizes [E]; and the plan
      that `unpermute` takes.
    """
    call = Call.here("permute")
    x = checks.as_float("x", x)
    tokens, _ = checks.check_shape("x", x, "T H")
    expert_ids = as_expert_ids(expert_ids, tokens, num_experts, call)
    plan = sort_slots(expert_ids, num_experts, call=call)
    return gather_rows(x, plan, call=call), plan.group_sizes, plan


def unpermute(rows: ArrayLike, plan: Plan, weights: ArrayLike | None = None) -> jax.Array:
    """Sums each token's rows, in slot order and at least float32. Unused slots are skipped.

    Args:
      rows: [T * k, H], in `permute`'s order. H need not be the one that was permuted.
      plan: From `permute`.
      weights: [T, k]; ones by default.

    Returns:
      [T, H], of `rows`' dtype.
    """
    call = Call.here("unpermute")
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be the third result of permute; got {type(plan).__name__}.")
    rows = checks.as_float("rows", rows)
    checks.check_shape("rows", rows, "T*k H", **{"T*k": plan.row_slots.shape[0]})
    weights = None if weights is None else as_slot_weights(weights, plan.slot_rows)
    return sum_slots(rows, plan, weights, call=call)


def as_expert_ids(expert_ids: ArrayLike, tokens: int, num_experts: int, call: Call) -> jax.Array:
    """`expert_ids` as int32 [T, k], within the limits."""
    check_integer("num_experts", num_experts, 1, checks.MAX_GROUPS)
    ids = checks.as_int32("expert_ids", expert_ids)
    _, top_k = checks.check_shape("expert_ids", ids, "T k", T=tokens)
    check_integer("the number of slots a token in expert_ids", top_k, 1, checks.MAX_TOP_K)
    checks.check_limit("slots in expert_ids", tokens * top_k, checks.MAX_ROWS)
    return checks.check_values(call, functools.partial(_find_bad_id, num_experts), ids)


def as_slot_weights(weights: ArrayLike, slots: jax.Array) -> jax.Array:
    """`weights` as a floating-point array of the shape of `slots` [T, k]."""
    array = checks.as_float("weights", weights)
    checks.check_shape("weights", array, "T k", T=slots.shape[0], k=slots.shape[1])
    return array


def _find_bad_id(num_experts: int, ids: np.ndarray) -> str | None:
    # -1 is how `route` marks a masked token, so it alone is taken as meant.
    bad = np.argwhere((ids < -1) | (ids >= num_experts))
    if not len(bad):
        return None
    token, slot = bad[0]
    return (
        f"expert_ids[{token}, {slot}] is {ids[token, slot]}, "
        f"but must be -1 or in [0, {num_experts})"
    )
