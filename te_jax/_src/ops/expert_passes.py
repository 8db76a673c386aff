"""The experts' forward and backward passes over a plan, for `experts` and expert parallelism."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from te_jax._src.backends.routing_reference import take
from te_jax._src.base.activations import BUILT_IN, Activation, wide_dtype, widen
from te_jax._src.base.call import Call
from te_jax._src.base.plan import PREACTIVATION_NAME, Plan
from te_jax._src.base.quantized import QuantizedRows, QuantizedWeights
from te_jax._src.ops import experts_fp8
from te_jax._src.ops.experts_fp8 import Fp8Weights
from te_jax._src.ops.grouped_gemm import wants_full_precision
from te_jax._src.primitives import experts as stages
from te_jax._src.primitives import fp8, grouped_gemm
from te_jax._src.primitives.experts import ExpertsSpec
from te_jax._src.primitives.permute import slot_dots, sum_slots

# The fewest columns that the fused weight gradient can address.
_NARROWEST_OPERAND = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertParams:
    """The weights of E experts. W is 2F for a gated activation and F otherwise.

    Attributes:
      wi: [E, H, W], the gate half and then the up half. An array or `QuantizedWeights`.
      wo: [E, F, H], likewise.
      bi: [E, W] or None.
      bo: [E, H] or None.
    """

    wi: Any
    wo: Any
    bi: jax.Array | None = None
    bo: jax.Array | None = None


def experts_spec(
    activation: Activation, weight_input: bool, call: Call, *, fp8: bool = False
) -> ExpertsSpec:
    return ExpertsSpec(
        activation=activation,
        weight_input=bool(weight_input),
        fp8=fp8,
        full_precision=wants_full_precision(None),
        call=call,
    )


def prepare_params(params: ExpertParams, dtype: Any, spec: ExpertsSpec) -> ExpertParams:
    """`params` as both passes take them for x of `dtype`: cast, and quantised if need be."""

    def cast(array: Any) -> Any:
        return (
            array if array is None or isinstance(array, QuantizedWeights) else array.astype(dtype)
        )

    prepared = ExpertParams(cast(params.wi), cast(params.wo), cast(params.bi), cast(params.bo))
    if not spec.fp8 or callable(spec.activation):
        return prepared
    gated = BUILT_IN[spec.activation].inputs == 2
    return dataclasses.replace(
        prepared,
        wi=Fp8Weights.of(params.wi, dtype, gated=gated, call=spec.call),
        wo=Fp8Weights.of(params.wo, dtype, gated=False, call=spec.call),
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
    quantized: QuantizedRows | None = None,
) -> tuple[jax.Array, Any]:
    """y [T, H], added in place to any `into`, and the pre-activations [R, W] if they are kept.

    `params` are prepared for `x` [T, H], and `weights` [T, k] are at least float32. In FP8,
    `quantized` may hold `x` already rounded.
    """
    before, after = (weights, None) if spec.weight_input else (None, weights)
    if spec.fp8:
        rows, kept = experts_fp8.forward(
            x, before, params, plan, spec, keep_preactivation, quantized
        )
    else:
        activations, *kept = stages.up(
            x, params.wi, params.bi, before, plan, spec, keep_preactivation=keep_preactivation
        )
        sizes = plan.group_sizes
        rows = grouped_gemm.product(activations, params.wo, sizes, bias=params.bo, **spec.gemm)
    y = sum_slots(rows, plan, after, into, call=spec.call)
    return y, checkpoint_name(kept[0], PREACTIVATION_NAME) if keep_preactivation else None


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
    """The gradients of `x`, `weights` and `params`, added in place to those given in `into`.

    The activation must be a built-in one; JAX can differentiate the forward pass of any other.
    """
    spec = spec.backward()
    old_dx, old_dweights, old = into or (None, None, None)
    old = old or jax.tree.map(lambda _: None, params)
    before, after = (weights, None) if spec.weight_input else (None, weights)
    sizes = plan.group_sizes

    def weight_grad(wrt: Any, total: Any, lhs: jax.Array, rhs: jax.Array, gather_lhs: bool) -> Any:
        if not isinstance(wrt, Fp8Weights):
            return stages.weight_grad(lhs, rhs, total, plan, spec, gather_lhs=gather_lhs)
        if wrt.trained is None:
            return Fp8Weights(None, None)
        return Fp8Weights(None, weight_grad(wrt.trained, total.trained, lhs, rhs, gather_lhs))

    down_grad: Any = experts_fp8.down_grad if spec.fp8 else stages.down_grad
    dpre, weighted, row_dots = down_grad(dy, params.wo, preactivation, after, plan, spec)
    dwo = weight_grad(params.wo, old.wo, weighted, dy, gather_lhs=False)
    if spec.fp8:
        wi = params.wi.rounded
        drows = fp8.transposed_product(dpre, wi, sizes, call=spec.call, out_dtype=x.dtype)
    else:
        drows = grouped_gemm.product(dpre, params.wi, sizes, transpose_rhs=True, **spec.gemm)
    dx = sum_slots(drows, plan, before, old_dx, call=spec.call)

    if spec.weight_input:
        dweights = slot_dots(drows, x, plan, call=spec.call)
        dproduct = (widen(dpre) * _row_weights(weights, plan)).astype(x.dtype)
    else:
        dweights, dproduct = take(row_dots, plan.slot_rows), dpre
        if params.bo is not None:
            dweights += _bias_dots(dy, params.bo, plan, spec)
    dwi = weight_grad(params.wi, old.wi, x, dproduct, gather_lhs=True)

    dbi = dbo = None
    if params.bi is not None:
        dbi = grouped_gemm.bias_grad(dpre, sizes, num_groups=sizes.shape[0], **spec.gemm)
    if params.bo is not None:
        column = _row_weights(jnp.ones_like(weights) if after is None else after, plan)
        columns = jnp.tile(column.astype(x.dtype), _NARROWEST_OPERAND)
        dbo = weight_grad(params.bo, None, columns, dy, gather_lhs=False)[:, 0]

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
