"""The experts' calls of the streaming kernel: the 4-bit up product, and a few tokens' pass."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from te_jax._src.core import native
from te_jax._src.core.arrays import blank_if_debugging
from te_jax._src.core.call import Call
from te_jax._src.core.native import or_empty
from te_jax._src.core.partitioning import Types
from te_jax._src.experts.activations import BuiltIn
from te_jax._src.experts.ffi import activation_attributes, or_unwanted, update_operands
from te_jax._src.experts.params import ExpertParams, parts_of
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.quantized import is_four_bit, is_quantized, packed
from te_jax._src.gemm.ffi import row_tiles


def _matrices(matrices: Any, bias: jax.Array | None, dtype: Any) -> list[jax.Array]:
    """The handlers' three operands for them: values, scales and a bias."""
    if is_quantized(matrices):
        values, scales = jax.tree.leaves(packed(matrices) if is_four_bit(matrices) else matrices)
    else:
        values, scales = or_empty(matrices, dtype), or_empty(None, dtype)
    return [values, scales, or_empty(bias, dtype)]


def _halves(wi: Sequence[Any], bi: Sequence[Any] | None, dtype: Any) -> list[jax.Array]:
    (gate, up), (gate_bias, up_bias) = ([*(parts or ()), None, None][:2] for parts in (wi, bi))
    return [*_matrices(gate, gate_bias, dtype), *_matrices(up, up_bias, dtype)]


def up(results: Types, operands: Any, activation: BuiltIn, call: Call) -> list[jax.Array]:
    x, wi, bi, input_weights, plan, update = operands
    tiles = row_tiles(plan.group_sizes.shape[0], plan.row_slots.shape[0])
    outputs = native.ffi_call("te_experts_up_four_bit", [*or_unwanted(results, 2, x.dtype), tiles])(
        x,
        *_halves(wi, bi, x.dtype),
        plan.group_sizes,
        plan.row_slots,
        or_empty(input_weights, np.float32),
        *update_operands(update, x.dtype),
        top_k=np.int32(plan.slot_rows.shape[1]),
        sm_margin=np.int32(call.options.sm_margin),
        **activation_attributes(activation),
    )
    return [blank_if_debugging(output, plan.used) for output in outputs[: len(results)]]


def few_tokens(
    name: str,
    spec: ExpertsSpec,
    x: jax.Array,
    params: ExpertParams,
    operands: Sequence[jax.Array],
    results: Types,
    *,
    top_k: int,
    all_experts: int,
    **attributes: Any,
) -> list[jax.Array]:
    """y [T, H] and the handler's own `results`, from its own `operands` and `attributes`."""
    assert isinstance(spec.activation, BuiltIn)
    slots, (experts, width, hidden) = len(x) * top_k, params.wo.shape
    scratch = [
        jax.ShapeDtypeStruct((slots, width), x.dtype),
        jax.ShapeDtypeStruct((slots, hidden), x.dtype),
        jax.ShapeDtypeStruct((2, slots), np.int32),
        row_tiles(experts, slots),
    ]
    y, *rest = native.ffi_call(name, [jax.ShapeDtypeStruct(x.shape, x.dtype), *scratch, *results])(
        x,
        *_halves(parts_of(params.wi), None if params.bi is None else parts_of(params.bi), x.dtype),
        *_matrices(params.wo, params.bo, x.dtype),
        *operands,
        top_k=np.int32(top_k),
        all_experts=np.int32(all_experts),
        weight_input=spec.weight_input,
        sm_margin=np.int32(spec.call.options.sm_margin),
        **activation_attributes(spec.activation),
        **attributes,
    )
    return [y, *rest[len(scratch) :]]
