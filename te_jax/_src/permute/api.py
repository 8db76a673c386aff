"""Moving tokens into expert order and back."""

import jax
from jax.typing import ArrayLike

from te_jax._src.core import checks
from te_jax._src.core.call import Call
from te_jax._src.permute.plan import Plan
from te_jax._src.permute.primitives import gather_rows, sort_slots, sum_slots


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
    expert_ids = checks.as_expert_ids(expert_ids, (tokens,), num_experts, call)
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
    weights = None if weights is None else checks.as_routing_weights(weights, plan.slot_rows)
    return sum_slots(rows, plan, weights, call=call)
