"""The experts' products in FP8: both forward ones and both input gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from te_jax._src.backends.fp8 import sort_rows
from te_jax._src.base import quantized
from te_jax._src.base.activations import activate
from te_jax._src.base.call import Call
from te_jax._src.base.plan import Plan
from te_jax._src.base.quantized import QuantizedRows, QuantizedWeights
from te_jax._src.ops.fp8 import fp8_grouped_gemm
from te_jax._src.primitives import experts_fp8, fp8
from te_jax._src.primitives.experts import ExpertsSpec, activation_grads
from te_jax._src.primitives.permute import gather_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Weights:
    """Weights as the FP8 passes take them. In a gradient, `rounded` is None."""

    rounded: Any  # The QuantizedWeights that the products read.
    trained: jax.Array | None  # What receives the gradient; None if they came quantised.

    @classmethod
    def of(cls, weights: Any, dtype: Any, *, gated: bool, call: Call) -> "Fp8Weights":
        if isinstance(weights, QuantizedWeights):
            return cls(weights, None)
        return cls(fp8.quantize_weights(weights, gated=gated, call=call), weights.astype(dtype))


def differentiable_product(
    rows: jax.Array, weights: Any, sizes: jax.Array, bias: jax.Array | None, call: Call
) -> jax.Array:
    """`grouped_gemm` in FP8, for code that JAX differentiates."""
    options: dict[str, Any] = {"transpose_rhs": False, "out_dtype": rows.dtype, "out_spec": None}
    return fp8_grouped_gemm(rows, weights, sizes, None, bias, call=call, **options)


def forward(
    x: jax.Array,
    input_weights: jax.Array | None,
    params: Any,
    plan: Plan,
    spec: ExpertsSpec,
    keep_preactivation: bool,
    quantized_x: QuantizedRows | None,
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """The experts' outputs [R, H], and a list of any pre-activations [R, W]."""
    sizes, call = plan.group_sizes, spec.call
    if callable(spec.activation):
        copies = gather_rows(x, plan, input_weights, call=call)
        pre = differentiable_product(copies, params.wi, sizes, params.bi, call)
        hidden = activate(spec.activation, pre)
        return differentiable_product(hidden, params.wo, sizes, params.bo, call), [pre]

    if quantized_x is None:
        rows = fp8.quantize_rows(x, plan, call=call)
    else:
        rows = sort_rows(quantized_x, plan.row_slots, plan.slot_rows)
    options: dict[str, Any] = {"dtype": x.dtype, "keep_preactivation": keep_preactivation}
    act, kept = experts_fp8.up(
        rows, params.wi.rounded, params.bi, input_weights, plan, spec, **options
    )
    out = fp8.product(act, params.wo.rounded, sizes, bias=params.bo, call=call, out_dtype=x.dtype)
    return out, kept


def down_grad(
    dy: jax.Array,
    wo: Fp8Weights,
    preactivation: jax.Array,
    weights: jax.Array | None,
    plan: Plan,
    spec: ExpertsSpec,
) -> Sequence[jax.Array]:
    """As the 16-bit stage of this name."""
    rows, transposed = fp8.quantize_rows(dy, plan, call=spec.call), quantized.transposed(wo.rounded)
    grad = fp8.product(rows, transposed, plan.group_sizes, call=spec.call, out_dtype=dy.dtype)
    return activation_grads(grad, preactivation, weights, plan, spec.activation)
