"""The experts' forward and backward passes over a plan, for `experts` and expert parallelism."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from te_jax._src.backends.routing_reference import take
from te_jax._src.base.activations import Activation, wide_dtype, widen
from te_jax._src.base.call import Call
from te_jax._src.base.plan import PREACTIVATION_NAME, Plan
from te_jax._src.ops.grouped_gemm import wants_full_precision
from te_jax._src.primitives import experts as stages
from te_jax._src.primitives import grouped_gemm
from te_jax._src.primitives.experts import ExpertsSpec
from te_jax._src.primitives.permute import slot_dots, sum_slots

# The fewest columns that the fused weight gradient can address.
_NARROWEST_OPERAND = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertParams:
    """The weights of E experts. W is 2F for a gated activation and F otherwise.

    Attributes:
      wi: [E, H, W], the gate half and then the up half.
      wo: [E, F, H].
      bi: [E, W] or None.
      bo: [E, H] or None.
    """

    wi: jax.Array
    wo: jax.Array
    bi: jax.Array | None = None
    bo: jax.Array | None = None


def experts_spec(activation: Activation, weight_input: bool, call: Call) -> ExpertsSpec:
    return ExpertsSpec(
        activation=activation,
        weight_input=bool(weight_input),
        full_precision=wants_full_precision(None),
        call=call,
    )


def experts_forward(
    x: jax.Array,
    weights: jax.Array,
    params: ExpertParams,
    plan: Plan,
    spec: ExpertsSpec,
    into: jax.Array | None = None,
    *,
    keep_preactivation: bool = True,
) -> tuple[jax.Array, Any]:
    """y [T, H], added in place to any `into`, and the pre-activations [R, W] if they are kept.

    `params` have the dtype of `x` [T, H], and `weights` [T, k] are at least float32.
    """
    before, after = (weights, None) if spec.weight_input else (None, weights)
    activations, *kept = stages.up(
        x, params.wi, params.bi, before, plan, spec, keep_preactivation=keep_preactivation
    )
    sizes = plan.group_sizes
    rows = grouped_gemm.product(activations, params.wo, sizes, bias=params.bo, **spec.gemm)
    y = sum_slots(rows, plan, after, into, call=spec.call)
    return y, checkpoint_name(kept[0], PREACTIVATION_NAME) if kept else None


def experts_backward(
    x: jax.Array,
    weights: jax.Array,
    params: ExpertParams,
    plan: Plan,
    spec: ExpertsSpec,
    preactivation: jax.Array,
    dy: jax.Array,
    into: tuple[Any, Any, Any] | None = None,
) -> tuple[jax.Array, jax.Array, ExpertParams]:
    """The gradients of `x`, `weights` and `params`, added in place to those given in `into`."""
    spec = spec.backward()
    old_dx, old_dweights, old = into or (None, None, None)
    old = old or jax.tree.map(lambda _: None, params)
    before, after = (weights, None) if spec.weight_input else (None, weights)
    sizes = plan.group_sizes

    dpre, weighted, row_dots = stages.down_grad(dy, params.wo, preactivation, after, plan, spec)
    dwo = stages.weight_grad(weighted, dy, old.wo, plan, spec, gather_lhs=False)
    drows = grouped_gemm.product(dpre, params.wi, sizes, transpose_rhs=True, **spec.gemm)
    dx = sum_slots(drows, plan, before, old_dx, call=spec.call)

    if spec.weight_input:
        dweights = slot_dots(drows, x, plan, call=spec.call)
        dproduct = (widen(dpre) * _row_weights(weights, plan)).astype(x.dtype)
    else:
        dweights, dproduct = take(row_dots, plan.slot_rows), dpre
        if params.bo is not None:
            dweights += _bias_dots(dy, params.bo, plan, spec)
    dwi = stages.weight_grad(x, dproduct, old.wi, plan, spec, gather_lhs=True)

    dbi = dbo = None
    if params.bi is not None:
        dbi = grouped_gemm.bias_grad(dpre, sizes, num_groups=sizes.shape[0], **spec.gemm)
    if params.bo is not None:
        column = _row_weights(jnp.ones_like(weights) if after is None else after, plan)
        columns = jnp.tile(column.astype(x.dtype), _NARROWEST_OPERAND)
        dbo = stages.weight_grad(columns, dy, None, plan, spec, gather_lhs=False)[:, 0]

    dweights = _add(old_dweights, dweights.astype(weights.dtype))
    return dx, dweights, ExpertParams(dwi, dwo, _add(old.bi, dbi), _add(old.bo, dbo))


def _add(old: Any, new: Any) -> Any:
    return new if old is None else old + new


def _row_weights(weights: jax.Array, plan: Plan) -> jax.Array:
    return take(weights.ravel(), plan.row_slots)[:, None]


def _bias_dots(dy: jax.Array, bo: jax.Array, plan: Plan, spec: ExpertsSpec) -> jax.Array:
    """The dot product of each used slot's `dy` with its expert's output bias: [T, k]."""
    precision = lax.Precision.HIGHEST if spec.full_precision else None
    dots = jnp.dot(dy, bo.T, precision=precision, preferred_element_type=wide_dtype(dy.dtype))
    ends = jnp.cumsum(plan.group_sizes)
    row = plan.slot_rows[..., None]
    return jnp.where((ends - plan.group_sizes <= row) & (row < ends), dots[:, None], 0).sum(-1)
