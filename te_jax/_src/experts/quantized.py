"""The stages of the experts on quantised weights and rows. primitives.py describes them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from te_jax._src.core import versions
from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, Target
from te_jax._src.core.partitioning import Types
from te_jax._src.core.primitive import Primitive
from te_jax._src.experts import ffi
from te_jax._src.experts import primitives as stages
from te_jax._src.experts.activations import BuiltIn, activate
from te_jax._src.experts.primitives import DownGrad, Up
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.blocks import ALIGNMENT, BLOCK, num_blocks, pad_halves
from te_jax._src.formats.fp8 import row_types
from te_jax._src.formats.quantized import QuantizedRows
from te_jax._src.formats.transposed import Transposed
from te_jax._src.gemm import quantized as gemm
from te_jax._src.gemm.kernels import Problem


def quantize_rows(x: jax.Array, plan: Any, spec: ExpertsSpec) -> QuantizedRows:
    assert spec.recipe.rows
    return spec.recipe.rows.quantize_rows(x, plan, call=spec.call)


def up(operands: Up, spec: ExpertsSpec, *, dtype: Any, keep_preactivation: bool) -> tuple[Any, ...]:
    """Quantised activations [R, F] and, if kept, pre-activations [R, W] of `dtype`."""
    params = {"dtype": np.dtype(dtype), "keep_preactivation": keep_preactivation}
    values, scales, *kept = _up_p(operands, spec=spec, call=spec.call, **params)
    return QuantizedRows(values, scales), *kept


def down_and_input_grads(operands: DownGrad, wi: Transposed, spec: ExpertsSpec) -> list[jax.Array]:
    """The results of `stages.down_grad`, and then of `stages.input_grad`. `wo` is `Transposed`."""
    dy, plan = operands.dy, operands.plan
    operands = operands._replace(dy=quantize_rows(dy, plan, spec), wo=operands.wo.as_weights())
    *results, values, scales = _down_grad_p(operands, spec=spec, parts=wi.parts, call=spec.call)
    options = {"call": spec.call, "out_dtype": dy.dtype}
    dpre = QuantizedRows(values, scales)
    return [*results, gemm.product(dpre, wi.as_weights(), plan.group_sizes, **options)]


def _why_not_fused(
    dtype: np.dtype, width: int, halves_are_apart: bool, spec: ExpertsSpec
) -> str | None:
    """The kernels start the pre-activations' blocks afresh with each half."""
    if dtype.itemsize != 2:
        return f"x is {dtype}"
    if halves_are_apart != spec.activation.is_gated and width % (2 * BLOCK):
        return f"wi was quantised with gated={halves_are_apart}"
    return None


# The up product and the activation.


def _up_results(
    operands: Up, *, spec: ExpertsSpec, dtype: np.dtype, keep_preactivation: bool, call: Call
) -> Types:
    rows, (size, width) = operands.x.shape[0], stages.widths(operands.wi, spec)
    preactivation = jax.ShapeDtypeStruct((rows, width), dtype)
    return [*row_types(rows, size), preactivation][: 2 + keep_preactivation]


def _select_up(
    target: Target, operands: Up, *, spec: ExpertsSpec, dtype: np.dtype, call: Call, **_: Any
) -> Choice:
    (m, k), first = operands.x.shape, operands.wi[0]
    size, width = stages.widths(operands.wi, spec)
    problem = Problem(
        m=m,
        k=k,
        n=num_blocks(width, gated=True) * BLOCK if first.gated else first.shape[2],
        groups=first.shape[0],
        out_dtype=dtype,
        format=spec.recipe.weights,
        has_bias=operands.bi is not None,
    )
    obstacle = _why_not_fused(dtype, width, first.gated or len(operands.wi) == 2, spec)
    if size % ALIGNMENT:
        obstacle = f"F is {size}, not a multiple of {ALIGNMENT}"
    return stages.select_stage(problem, obstacle, target, call)


def _run_up(
    choice: Choice,
    results: Types,
    operands: Up,
    *,
    spec: ExpertsSpec,
    dtype: np.dtype,
    call: Call,
    **_: Any,
) -> Sequence[jax.Array]:
    if choice.kernel == stages.FUSED:
        assert isinstance(spec.activation, BuiltIn)
        return ffi.up_fp8(results, operands, spec.activation, dtype, call)
    rows, wi, bi, input_weights, plan, _update = operands
    if input_weights is not None:
        rows = rows._replace(scales=rows.scales * plan.of_rows(input_weights))

    def product(matrices: Any, bias: jax.Array | None) -> jax.Array:
        return gemm.product(rows, matrices, plan.group_sizes, bias=bias, call=call, out_dtype=dtype)

    pre = stages.side_by_side(product, wi, bi)
    return [*quantize_rows(activate(spec.activation, pre), None, spec), pre][: len(results)]


_up_p = Primitive("te_experts_up_fp8", results=_up_results, select=_select_up, run=_run_up)
versions.register_dce_rule(_up_p, stages.drop_unused_preactivation)


# The gradient of the down product and the activation. It also quantises the pre-activations'
# gradient, in the blocks of a `wi` that has so many `parts`.


def _down_grad_results(operands: DownGrad, *, parts: int, **_: Any) -> Types:
    (rows, width), dtype = operands.preactivation.shape, operands.preactivation.dtype
    padded = num_blocks(width, gated=True) * BLOCK if parts == 2 else width
    return [
        jax.ShapeDtypeStruct((rows, width), dtype),
        jax.ShapeDtypeStruct((rows, operands.wo.shape[2]), dtype),
        jax.ShapeDtypeStruct((rows,), np.float32),
        *row_types(rows, padded),
    ]


def _select_down_grad(
    target: Target, operands: DownGrad, *, spec: ExpertsSpec, parts: int, call: Call
) -> Choice:
    (m, k), (groups, _, n), pre = operands.dy.shape, operands.wo.shape, operands.preactivation
    problem = Problem(m=m, k=k, n=n, groups=groups, out_dtype=pre.dtype, format=spec.recipe.weights)
    obstacle = _why_not_fused(pre.dtype, pre.shape[1], parts == 2, spec)
    return stages.select_stage(problem, obstacle, target, call)


def _run_down_grad(
    choice: Choice, results: Types, operands: DownGrad, *, spec: ExpertsSpec, parts: int, call: Call
) -> Sequence[jax.Array]:
    if choice.kernel == stages.FUSED:
        assert isinstance(spec.activation, BuiltIn)
        return ffi.down_grad(results, operands, spec.activation, call)
    options = {"call": call, "out_dtype": operands.preactivation.dtype}
    grad = gemm.product(operands.dy, operands.wo, operands.plan.group_sizes, **options)
    dpre, *others = stages.activation_grads(grad, operands, spec)
    return [dpre, *others, *quantize_rows(pad_halves(dpre, 1) if parts == 2 else dpre, None, spec)]


_down_grad_p = Primitive(
    "te_experts_down_grad_fp8",
    results=_down_grad_results,
    select=_select_down_grad,
    run=_run_down_grad,
)
