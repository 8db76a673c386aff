"""The fused stages of the experts on one device: when they can run, and their FFI calls."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.backends.choice import Choice, Target
from te_jax._src.backends.fp8 import FP8_KERNEL, select_fp8
from te_jax._src.backends.native_gemm import product_scratch, weight_grad_scratch
from te_jax._src.backends.routing import for_handler, is_absent
from te_jax._src.backends.select import Problem, select_grouped_gemm
from te_jax._src.base.activations import BUILT_IN
from te_jax._src.base.call import Call
from te_jax._src.base.plan import Plan

Types = Sequence[jax.ShapeDtypeStruct]

FUSED = "fused"
# Each partial sum of a routing weight's gradient covers this many columns of F.
_COLUMNS_PER_PART = 128


def select_stage(problem: Problem, tokens: int, target: Target, call: Call) -> Choice:
    """Fuses a stage wherever its product alone would run on the wgmma kernel."""
    choice = select_grouped_gemm(problem, target, call.options)
    if choice.kernel == "wgmma" and tokens != 0:
        return dataclasses.replace(choice, kernel=FUSED, reason=f"fused {choice.reason}")
    return dataclasses.replace(choice, reason=f"not fused; {choice.reason}")


def select_fp8_stage(problem: Problem, obstacle: str | None, target: Target, call: Call) -> Choice:
    """Fuses a stage wherever its product would run on the FP8 kernel, but for any `obstacle`."""
    choice = select_fp8(problem, target, call.options)
    if choice.kernel == FP8_KERNEL and not obstacle:
        return dataclasses.replace(choice, kernel=FUSED, reason=f"fused {choice.reason}")
    why = f", as {obstacle}" if obstacle else ""
    return dataclasses.replace(choice, reason=f"not fused{why}; {choice.reason}")


def _gemm_scratch(plan: Plan) -> jax.ShapeDtypeStruct:
    return product_scratch(plan.group_sizes.shape[0])


def _attributes(plan: Plan, call: Call, activation: str | None = None) -> dict[str, np.int32]:
    values = {"top_k": plan.slot_rows.shape[1], "sm_margin": call.options.sm_margin}
    if activation:
        values["activation"] = BUILT_IN[activation].code
    return {name: np.int32(value) for name, value in values.items()}


def up(
    results: Types,
    x: jax.Array,
    wi: jax.Array,
    bi: jax.Array,
    input_weights: jax.Array,
    plan: Plan,
    activation: str,
    call: Call,
) -> Sequence[jax.Array]:
    preactivation = results[1] if len(results) > 1 else jax.ShapeDtypeStruct((0,), x.dtype)
    operands = x, wi, bi, plan.group_sizes, plan.row_slots, input_weights
    kernel = jax.ffi.ffi_call("te_experts_up", [results[0], preactivation, _gemm_scratch(plan)])
    return kernel(*for_handler(*operands), **_attributes(plan, call, activation))[: len(results)]


def up_fp8(
    results: Types,
    factors_and_bias: Sequence[jax.Array],
    input_weights: jax.Array,
    plan: Plan,
    activation: str,
    call: Call,
) -> Sequence[jax.Array]:
    # Even when it is absent, the bias has the dtype that the kernel rounds to.
    unwanted = jax.ShapeDtypeStruct((0,), factors_and_bias[-1].dtype)
    operands = *factors_and_bias, plan.group_sizes, plan.row_slots, input_weights
    kernel = jax.ffi.ffi_call("te_experts_up_fp8", [*[*results, unwanted][:3], _gemm_scratch(plan)])
    return kernel(*for_handler(*operands), **_attributes(plan, call, activation))[: len(results)]


def down_grad(
    results: Types,
    dy: jax.Array,
    wo: jax.Array,
    preactivation: jax.Array,
    weights: jax.Array,
    plan: Plan,
    activation: str,
    call: Call,
) -> Sequence[jax.Array]:
    count = -(-wo.shape[1] // _COLUMNS_PER_PART)
    parts = jax.ShapeDtypeStruct((count, preactivation.shape[0]), jnp.float32)
    operands = dy, wo, preactivation, plan.group_sizes, plan.row_slots, weights
    kernel = jax.ffi.ffi_call("te_experts_down_grad", [*results[:2], parts, _gemm_scratch(plan)])
    *rows, partial_dots, _ = kernel(*for_handler(*operands), **_attributes(plan, call, activation))
    return [*rows, partial_dots.sum(0)]


def weight_grad(
    results: Types,
    lhs: jax.Array,
    rhs: jax.Array,
    initial: jax.Array,
    plan: Plan,
    gather_lhs: bool,
    call: Call,
) -> Sequence[jax.Array]:
    operands = lhs, rhs, plan.group_sizes, plan.row_slots, initial
    kernel = jax.ffi.ffi_call(
        "te_experts_weight_grad",
        [*results, weight_grad_scratch(results[0], plan.row_slots.shape[0])],
        input_output_aliases={} if is_absent(initial) else {4: 0},
    )
    return kernel(*for_handler(*operands), gather_lhs=gather_lhs, **_attributes(plan, call))[:1]
