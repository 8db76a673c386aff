"""The experts' up product in FP8, with the activation and its quantising as one stage."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.typing import DTypeLike

from te_jax._src.backends import experts as fused
from te_jax._src.backends.choice import Choice, Target
from te_jax._src.backends.routing import is_absent, or_absent, or_none
from te_jax._src.backends.routing_reference import take
from te_jax._src.backends.select import Problem
from te_jax._src.base import versions
from te_jax._src.base.activations import BUILT_IN, ActivationName, activate
from te_jax._src.base.call import Call
from te_jax._src.base.plan import Plan
from te_jax._src.base.quantized import ALIGNMENT, BLOCK, QuantizedRows, QuantizedWeights
from te_jax._src.primitives import fp8
from te_jax._src.primitives.experts import ExpertsSpec, drop_unused_preactivation
from te_jax._src.primitives.partitioning import Types
from te_jax._src.primitives.primitive import Primitive


@dataclasses.dataclass(frozen=True)
class _Up:
    activation: ActivationName
    gated_scales: bool  # Whether wi's two halves are scaled separately.
    dtype: np.dtype  # Of the bias and the pre-activations.

    def expert_size(self, wi_values: Any) -> int:
        return wi_values.shape[1] // BUILT_IN[self.activation].inputs


def up(
    rows: QuantizedRows,
    wi: QuantizedWeights,
    bi: jax.Array | None,
    input_weights: jax.Array | None,
    plan: Plan,
    spec: ExpertsSpec,
    *,
    dtype: DTypeLike,
    keep_preactivation: bool,
) -> tuple[QuantizedRows, Sequence[jax.Array]]:
    """Activations [R, F] and a list of any pre-activations [R, W], from sorted `rows` [R, H]."""
    values, scales, *kept = up_p(
        *rows,
        *jax.tree.leaves(wi),
        or_absent(bi, dtype),
        or_absent(input_weights, np.float32),
        *jax.tree.leaves(plan),
        stage=_Up(cast(ActivationName, spec.activation), wi.gated, np.dtype(dtype)),
        keep_preactivation=keep_preactivation,
        call=spec.call,
    )
    return QuantizedRows(values, scales), kept


def _results(*operands: Any, stage: _Up, keep_preactivation: bool, call: Call) -> Types:
    rows, wi = operands[0].shape[0], operands[2]
    preactivation = jax.ShapeDtypeStruct((rows, wi.shape[1]), stage.dtype)
    return [*fp8.row_types(rows, stage.expert_size(wi)), preactivation][: 2 + keep_preactivation]


def _select(target: Target, *operands: Any, stage: _Up, call: Call, **_: Any) -> Choice:
    rows, wi, bi = operands[0], operands[2], operands[4]
    num_experts, width, _ = wi.shape
    size = stage.expert_size(wi)
    problem = Problem(
        m=rows.shape[0],
        k=rows.shape[1],
        n=width,
        groups=num_experts,
        dtype=rows.dtype,
        out_dtype=stage.dtype,
        has_bias=not is_absent(bi),
    )
    obstacle = None
    if stage.dtype.itemsize != 2:
        obstacle = f"x is {stage.dtype}"
    elif size % ALIGNMENT:
        obstacle = f"F is {size}, not a multiple of {ALIGNMENT}"
    elif stage.gated_scales != (width != size) and width % (2 * BLOCK):
        obstacle = f"wi was quantised with gated={stage.gated_scales}"
    return fused.select_fp8_stage(problem, obstacle, target, call)


def _run(
    choice: Choice, results: Types, *operands: Any, stage: _Up, call: Call, **_: Any
) -> Sequence[jax.Array]:
    values, scales, wi_values, wi_scales, bi, input_weights = operands[:-3]
    plan = Plan(*operands[-3:])
    if choice.kernel == fused.FUSED:
        return fused.up_fp8(results, operands[:5], input_weights, plan, stage.activation, call)
    if not is_absent(input_weights):
        scales *= take(input_weights.ravel(), plan.row_slots)
    wi = QuantizedWeights(wi_values, wi_scales, wi_values.shape[2], stage.gated_scales)
    rows, sizes = QuantizedRows(values, scales), plan.group_sizes
    pre = fp8.product(rows, wi, sizes, bias=or_none(bi), call=call, out_dtype=stage.dtype)
    return [*fp8.quantize_rows(activate(stage.activation, pre), call=call), pre][: len(results)]


up_p = Primitive("te_experts_up_fp8", results=_results, select=_select, run=_run)
versions.register_dce_rule(up_p, drop_unused_preactivation)
