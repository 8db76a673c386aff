"""The FFI calls of the fused stages. `wi`, `bi` and weight gradients are tuples of parts."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.core import native
from te_jax._src.core.arrays import blank_if_debugging
from te_jax._src.core.call import Call
from te_jax._src.core.native import or_empty
from te_jax._src.core.partitioning import Types
from te_jax._src.experts.activations import BuiltIn, SwiGLU
from te_jax._src.formats.quantized import is_four_bit, packed
from te_jax._src.gemm.ffi import four_bit_product, product_scratch, row_tiles, weight_grad_scratch
from te_jax._src.permute.plan import Plan

# Each partial sum of a routing weight's gradient covers this many columns of F.
_COLUMNS_PER_PART = 128


def _attributes(plan: Plan, call: Call, activation: BuiltIn | None = None) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "top_k": np.int32(plan.slot_rows.shape[1]),
        "sm_margin": np.int32(call.options.sm_margin),
    }
    return attributes if activation is None else attributes | activation_attributes(activation)


def activation_attributes(activation: BuiltIn) -> dict[str, Any]:
    settings = activation if isinstance(activation, SwiGLU) else SwiGLU()
    return {
        "activation": activation.kind,
        "alpha": np.float32(settings.alpha),
        "limit": np.float32(settings.limit or np.inf),
        "up_bias": np.float32(settings.up_bias),
    }


def _two(parts: Sequence[jax.Array] | None, dtype: Any) -> list[jax.Array]:
    """The handlers take a first and a second part, either of which may be absent."""
    return [or_empty(part, dtype) for part in [*(parts or ()), None, None][:2]]


def update_operands(update: Any, dtype: Any) -> list[jax.Array]:
    """Its rows, and the two parts of its matrices."""
    rows, matrices = update or (None, None)
    return [or_empty(rows, dtype), *_two(matrices, dtype)]


def or_unwanted(results: Types, count: int, dtype: Any) -> list[jax.ShapeDtypeStruct]:
    return [*results, jax.ShapeDtypeStruct((0,), dtype)][:count]


def _scratch(plan: Plan) -> jax.ShapeDtypeStruct:
    return product_scratch(plan.group_sizes.shape[0])


def up(results: Types, operands: Any, activation: BuiltIn, call: Call) -> list[jax.Array]:
    x, wi, bi, input_weights, plan, update = operands
    outputs = native.ffi_call("te_experts_up", [*or_unwanted(results, 2, x.dtype), _scratch(plan)])(
        x,
        *_two(wi, x.dtype),
        *_two(bi, x.dtype),
        plan.group_sizes,
        plan.row_slots,
        or_empty(input_weights, np.float32),
        *update_operands(update, x.dtype),
        **_attributes(plan, call, activation),
    )
    return [blank_if_debugging(output, plan.used) for output in outputs[: len(results)]]


def up_fp8(
    results: Types, operands: Any, activation: BuiltIn, dtype: Any, call: Call
) -> list[jax.Array]:
    rows, wi, bi, input_weights, plan, _ = operands
    values = _two([part._values for part in wi], rows.values.dtype)
    scales = _two([part._scales for part in wi], np.float32)
    # Even when they are unwanted, the pre-activations have the dtype that the kernel rounds to.
    outputs = native.ffi_call(
        "te_experts_up_fp8", [*or_unwanted(results, 3, dtype), _scratch(plan)]
    )(
        *rows,
        *(values[0], scales[0], values[1], scales[1]),
        *_two(bi, dtype),
        plan.group_sizes,
        plan.row_slots,
        or_empty(input_weights, np.float32),
        **_attributes(plan, call, activation),
    )
    row_axes = (0, 1, 0)[: len(results)]
    return [blank_if_debugging(outputs[i], plan.used, axis) for i, axis in enumerate(row_axes)]


def down(results: Types, operands: Any, call: Call) -> list[jax.Array]:
    activations, wo, bo, plan, update = operands
    if is_four_bit(wo):
        return _four_bit_product(results, activations, wo, bo, plan, update, call)
    matrices = [wo, or_empty(bo, wo.dtype)]
    return _product("te_experts_down", results, activations, matrices, plan, update, call)


def down_grad(results: Types, operands: Any, activation: BuiltIn, call: Call) -> list[jax.Array]:
    """In FP8 the results go on with the values and scales of the first, quantised."""
    dy, wo, preactivation, weights, plan, update = operands
    count = -(-results[1].shape[1] // _COLUMNS_PER_PART)
    parts = jax.ShapeDtypeStruct((count, preactivation.shape[0]), jnp.float32)
    name, scratch = "te_experts_down_grad" + "_fp8" * bool(results[3:]), _scratch(plan)
    if is_four_bit(wo):
        name, wo = f"{name}_four_bit", packed(wo)
        scratch = row_tiles(len(plan.group_sizes), preactivation.shape[0])
    dpre, weighted, partial_dots, *rounded, _ = native.ffi_call(
        name, [*results[:2], parts, *results[3:], scratch]
    )(
        *jax.tree.leaves((dy, wo)),
        preactivation,
        plan.group_sizes,
        plan.row_slots,
        or_empty(weights, np.float32),
        *(() if results[3:] else update_operands(update, dy.dtype)[:2]),
        **_attributes(plan, call, activation),
    )
    # XLA tunes the order of a reduction's terms, but not of these additions.
    dots = functools.reduce(jnp.add, jnp.unstack(partial_dots))
    outputs, row_axes = (dpre, weighted, dots, *rounded), (0, 0, 0, 0, 1)
    return [
        blank_if_debugging(o, plan.used, axis) for o, axis in zip(outputs, row_axes, strict=False)
    ]


def input_grad(results: Types, operands: Any, call: Call) -> list[jax.Array]:
    dpre, wi, plan, update = operands
    if is_four_bit(wi[0]):
        return _four_bit_product(results, dpre, wi[0], None, plan, update, call, transposed=True)
    return _product(
        "te_experts_input_grad", results, dpre, _two(wi, dpre.dtype), plan, update, call
    )


def _product(
    name: str, results: Types, lhs: jax.Array, matrices: Any, plan: Plan, update: Any, call: Call
) -> list[jax.Array]:
    operands = lhs, *matrices, plan.group_sizes, *update_operands(update, lhs.dtype)[:2]
    margin = np.int32(call.options.sm_margin)
    rows, _ = native.ffi_call(name, [*results, _scratch(plan)])(*operands, sm_margin=margin)
    return [blank_if_debugging(rows, plan.used)]


def _four_bit_product(
    results: Types,
    lhs: jax.Array,
    matrices: Any,
    bias: Any,
    plan: Plan,
    update: Any,
    call: Call,
    transposed: bool = False,
) -> list[jax.Array]:
    attributes = {"transpose_rhs": transposed, "sm_margin": np.int32(call.options.sm_margin)}
    operands = lhs, packed(matrices), plan.group_sizes, None, bias
    return [four_bit_product(attributes, results[0], *operands, (update.rows, update.matrices[0]))]


def weight_grad(results: Types, operands: Any, gather_lhs: bool, call: Call) -> Sequence[jax.Array]:
    lhs, rhs, initial, plan = operands
    dtype = results[0].dtype
    scratch = weight_grad_scratch(results[0], plan.row_slots.shape[0])
    return native.ffi_call(
        "te_experts_weight_grad",
        [*or_unwanted(results, 2, dtype), scratch],
        input_output_aliases={4 + part: part for part in range(len(initial or ()))},
    )(
        lhs,
        rhs,
        plan.group_sizes,
        plan.row_slots,
        *_two(initial, dtype),
        gather_lhs=gather_lhs,
        **_attributes(plan, call),
    )[: len(results)]
