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
from te_jax._src.experts.primitives import DownGrad, InputGrad, Up
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.blocks import ALIGNMENT, BLOCK, num_blocks
from te_jax._src.formats.fp8 import row_types
from te_jax._src.formats.quantized import QuantizedRows, transposed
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


def down_grad(operands: DownGrad, spec: ExpertsSpec) -> Sequence[jax.Array]:
    dy, plan = operands.dy, operands.plan
    rows, wo = quantize_rows(dy, plan, spec), transposed(operands.wo)
    grad = gemm.product(rows, wo, plan.group_sizes, call=spec.call, out_dtype=dy.dtype)
    return stages.activation_grads(grad, operands, spec)


def input_grad(operands: InputGrad, spec: ExpertsSpec) -> jax.Array:
    dpre, wi, plan = operands
    options = {"call": spec.call, "out_dtype": dpre.dtype}
    return gemm.transposed_product(dpre, wi, spec.recipe, plan.group_sizes, **options)


def _results(
    operands: Up, *, spec: ExpertsSpec, dtype: np.dtype, keep_preactivation: bool, call: Call
) -> Types:
    rows, (size, width) = operands.x.shape[0], stages.widths(operands.wi, spec)
    preactivation = jax.ShapeDtypeStruct((rows, width), dtype)
    return [*row_types(rows, size), preactivation][: 2 + keep_preactivation]


def _select(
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
    halves_are_apart = first.gated or len(operands.wi) == 2
    obstacle = None
    if dtype.itemsize != 2:
        obstacle = f"x is {dtype}"
    elif size % ALIGNMENT:
        obstacle = f"F is {size}, not a multiple of {ALIGNMENT}"
    elif halves_are_apart != spec.activation.is_gated and width % (2 * BLOCK):
        obstacle = f"wi was quantised with gated={first.gated}"
    return stages.select_stage(problem, obstacle, target, call)


def _run(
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
    rows, wi, bi, input_weights, plan = operands
    if input_weights is not None:
        rows = rows._replace(scales=rows.scales * plan.of_rows(input_weights))

    def product(matrices: Any, bias: jax.Array | None) -> jax.Array:
        return gemm.product(rows, matrices, plan.group_sizes, bias=bias, call=call, out_dtype=dtype)

    pre = stages.side_by_side(product, wi, bi)
    return [*quantize_rows(activate(spec.activation, pre), None, spec), pre][: len(results)]


_up_p = Primitive("te_experts_up_fp8", results=_results, select=_select, run=_run)
versions.register_dce_rule(_up_p, stages.drop_unused_preactivation)
