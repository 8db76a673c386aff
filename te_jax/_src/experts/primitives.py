"""The stages of the experts on unquantised operands.

Each is one fused kernel where the table of kernels allows, and otherwise the same maths composed
from a gather, grouped GEMMs and plain JAX. Rows past the last group of a result hold anything.
`wi`, `bi` and weight gradients are tuples: of one array, or of a gate's and an up projection's.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_jax._src.core import versions
from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, Target
from te_jax._src.core.dtypes import wide_dtype, widen
from te_jax._src.core.partitioning import Types
from te_jax._src.core.primitive import Primitive
from te_jax._src.experts import ffi, streaming
from te_jax._src.experts.activations import BuiltIn, activate
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.quantized import is_four_bit
from te_jax._src.gemm import kernels
from te_jax._src.gemm import primitives as gemm
from te_jax._src.gemm.kernels import Problem
from te_jax._src.permute.plan import Plan
from te_jax._src.permute.primitives import gather_rows, row_dots

FUSED = "fused"


class Update(NamedTuple):
    """LoRA's term of a stage's product: each row times its expert's matrix."""

    rows: Any  # [R, r]
    matrices: Any  # Parts that lie as the product's own do, with r as the length of the reduction


class Up(NamedTuple):
    x: Any  # [T, H], or sorted QuantizedRows [R, H]
    wi: Any
    bi: Any  # Or None
    input_weights: Any  # [T, k] or None
    plan: Any
    update: Any = None


class Down(NamedTuple):
    activations: Any  # [R, F]
    wo: Any
    bo: Any  # Or None
    plan: Any
    update: Any = None


class DownGrad(NamedTuple):
    dy: Any  # [T, H], or sorted QuantizedRows [R, H]
    wo: Any  # [E, F, H], or QuantizedWeights of its transpose
    preactivation: Any  # [R, W]
    weights: Any  # [T, k] or None
    plan: Any
    update: Any = None


class InputGrad(NamedTuple):
    dpre: Any  # [R, W]
    wi: Any
    plan: Any
    update: Any = None


class WeightGrad(NamedTuple):
    lhs: Any  # [R, K], or [T, K] if it is gathered
    rhs: Any  # [T, N] if it is gathered, or [R, N] with the parts' columns side by side
    initial: Any  # Parts [E, K, N] to add to, or None
    plan: Any


def select_stage(problem: Problem, obstacle: str | None, target: Target, call: Call) -> Choice:
    """Fuses a stage wherever the kernel of its product can, but for any `obstacle`."""
    choice = kernels.select(problem, target, call.options)
    if not kernels.can_fuse(choice, problem):
        return dataclasses.replace(choice, reason=f"not fused; {choice.reason}")
    if obstacle:
        return dataclasses.replace(choice, reason=f"not fused, as {obstacle}; {choice.reason}")
    return dataclasses.replace(choice, kernel=FUSED, reason=f"fused {choice.reason}")


def _select(
    target: Target,
    like: Any,
    plan: Plan,
    spec: ExpertsSpec,
    obstacle: str | None = None,
    **problem: Any,
) -> Choice:
    problem |= {"m": plan.row_slots.shape[0], "groups": plan.group_sizes.shape[0]}
    problem |= {"dtype": like.dtype, "out_dtype": like.dtype, "full_precision": spec.full_precision}
    if plan.slot_rows.shape[0] == 0:
        obstacle = "there are no tokens"
    return select_stage(Problem(**problem), obstacle, target, spec.call)


def _updated(
    result: jax.Array, update: Update | None, plan: Plan, spec: ExpertsSpec, **options: Any
) -> jax.Array:
    """For a stage that is not fused: `result` plus the update's term."""
    if update is None:
        return result
    options |= spec.gemm
    terms = [
        gemm.product(update.rows, part, plan.group_sizes, **options) for part in update.matrices
    ]
    return result + jax.lax.concatenate(terms, 1)


def _built_in(spec: ExpertsSpec) -> BuiltIn:
    assert isinstance(spec.activation, BuiltIn)
    return spec.activation


# The up product and the activation.


def up(operands: Up, spec: ExpertsSpec, *, keep_preactivation: bool) -> Sequence[jax.Array]:
    """Activations [R, F] and, if kept, pre-activations [R, W]."""
    return _up_p(operands, spec=spec, keep_preactivation=keep_preactivation, call=spec.call)


def widths(wi: Sequence[Any], spec: ExpertsSpec) -> tuple[int, int]:
    """F and W."""
    width = sum(part.shape[2] for part in wi)
    return width // 2 if spec.activation.is_gated else width, width


def _up_results(operands: Up, *, spec: ExpertsSpec, keep_preactivation: bool, call: Call) -> Types:
    rows, wanted = (
        operands.plan.row_slots.shape[0],
        widths(operands.wi, spec)[: 1 + keep_preactivation],
    )
    return [jax.ShapeDtypeStruct((rows, width), operands.x.dtype) for width in wanted]


def _select_up(target: Target, operands: Up, *, spec: ExpertsSpec, **_: Any) -> Choice:
    x, wi, bi, _weights, plan, _update = operands
    # The kernel loads the gate and up halves apart, so F must suit it too.
    why_not = (
        kernels.why_not_four_bit_columns if is_four_bit(wi[0]) else kernels.why_not_a_row_length
    )
    obstacle = why_not("F", widths(wi, spec)[0])
    problem = {"k": x.shape[1], "n": wi[0].shape[2], "four_bit": is_four_bit(wi[0])}
    return _select(target, x, plan, spec, obstacle, **problem, has_bias=bool(bi))


def side_by_side(product: Any, wi: Sequence[Any], bi: Sequence[Any] | None) -> jax.Array:
    """The pre-activations [R, W], from `product(matrices, bias)` for each part."""
    biases = bi or [None] * len(wi)
    return jnp.concatenate([product(w, b) for w, b in zip(wi, biases, strict=True)], axis=1)


def _run_up(
    choice: Choice, results: Types, operands: Up, *, spec: ExpertsSpec, call: Call, **_: Any
) -> Sequence[jax.Array]:
    if choice.kernel == FUSED:
        fused = streaming.up if is_four_bit(operands.wi[0]) else ffi.up
        return fused(results, operands, _built_in(spec), call)
    x, wi, bi, input_weights, plan, update = operands
    if update:
        update = update._replace(rows=plan.weighted(update.rows, input_weights))
    rows = gather_rows(x, plan, input_weights, call=call)
    pre = side_by_side(
        lambda w, b: gemm.product(rows, w, plan.group_sizes, bias=b, **spec.gemm), wi, bi
    )
    pre = _updated(pre, update, plan, spec)
    return [activate(spec.activation, pre), pre][: len(results)]


def drop_unused_preactivation(used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    """Spares the store where remat or a loop has left the pre-activations unread."""
    if not any(used):
        return [False] * len(eqn.invars), None
    if eqn.params["keep_preactivation"] and not used[-1]:
        params = {**eqn.params, "keep_preactivation": False}
        eqn = eqn.replace(outvars=eqn.outvars[:-1], params=params)
    return [True] * len(eqn.invars), eqn


_up_p = Primitive("te_experts_up", results=_up_results, select=_select_up, run=_run_up)
versions.register_dce_rule(_up_p, drop_unused_preactivation)


# The down product.


def down(operands: Down, spec: ExpertsSpec) -> jax.Array:
    """The experts' outputs [R, H]."""
    if operands.update is None:
        return _plain_down(operands, spec)
    return _down_p(operands, spec=spec, call=spec.call)[0]


def _plain_down(operands: Down, spec: ExpertsSpec) -> jax.Array:
    activations, wo, bo, plan, _ = operands
    return gemm.product(activations, wo, plan.group_sizes, None, bo, **spec.gemm)


def _down_results(operands: Down, **_: Any) -> Types:
    rows = operands.activations
    return [jax.ShapeDtypeStruct((rows.shape[0], operands.wo.shape[2]), rows.dtype)]


def _select_down(target: Target, operands: Down, *, spec: ExpertsSpec, **_: Any) -> Choice:
    rows, wo, bo, plan, _update = operands
    problem = {"k": wo.shape[1], "n": wo.shape[2], "four_bit": is_four_bit(wo)}
    return _select(target, rows, plan, spec, **problem, has_bias=bo is not None)


def _run_down(
    choice: Choice, results: Types, operands: Down, *, spec: ExpertsSpec, call: Call
) -> Sequence[jax.Array]:
    if choice.kernel == FUSED:
        return ffi.down(results, operands, call)
    return [_updated(_plain_down(operands, spec), operands.update, operands.plan, spec)]


_down_p = Primitive("te_experts_down", results=_down_results, select=_select_down, run=_run_down)


# The gradient of the down product and the activation.


def down_grad(operands: DownGrad, spec: ExpertsSpec) -> Sequence[jax.Array]:
    """Takes `dy` back through the weighted sum, the down product and the activation.

    Returns the pre-activations' gradient [R, W], the weighted activations [R, F], and the gradient
    of each row's weight [R].
    """
    return _down_grad_p(operands, spec=spec, call=spec.call)


def _down_grad_results(operands: DownGrad, **_: Any) -> Types:
    (rows, width), dtype = operands.preactivation.shape, operands.dy.dtype
    return [
        jax.ShapeDtypeStruct((rows, width), dtype),
        jax.ShapeDtypeStruct((rows, operands.wo.shape[1]), dtype),
        jax.ShapeDtypeStruct((rows,), wide_dtype(dtype)),
    ]


def _select_down_grad(target: Target, operands: DownGrad, *, spec: ExpertsSpec, **_: Any) -> Choice:
    _, width, hidden = operands.wo.shape
    problem = {"k": hidden, "n": width, "four_bit": is_four_bit(operands.wo)}
    return _select(target, operands.dy, operands.plan, spec, **problem)


def activation_grads(grad: jax.Array, operands: DownGrad, spec: ExpertsSpec) -> list[jax.Array]:
    """`down_grad`'s results from `grad` [R, F], the activations' gradient for weights of one."""
    function = functools.partial(activate, spec.activation)
    activations, pull_back = jax.vjp(function, widen(operands.preactivation))
    weight = 1 if operands.weights is None else operands.plan.of_rows(operands.weights)[:, None]
    return [
        pull_back(weight * widen(grad))[0].astype(grad.dtype),
        (weight * activations).astype(grad.dtype),
        row_dots(grad, activations.astype(grad.dtype), call=spec.call),
    ]


def _run_down_grad(
    choice: Choice, results: Types, operands: DownGrad, *, spec: ExpertsSpec, call: Call
) -> Sequence[jax.Array]:
    if choice.kernel == FUSED:
        return ffi.down_grad(results, operands, _built_in(spec), call)
    rows, sizes = gather_rows(operands.dy, operands.plan, call=call), operands.plan.group_sizes
    grad = gemm.product(rows, operands.wo, sizes, transpose_rhs=True, **spec.gemm)
    grad = _updated(grad, operands.update, operands.plan, spec, transpose_rhs=True)
    return activation_grads(grad, operands, spec)


_down_grad_p = Primitive(
    "te_experts_down_grad", results=_down_grad_results, select=_select_down_grad, run=_run_down_grad
)


# The gradient of the up product's rows.


def input_grad(operands: InputGrad, spec: ExpertsSpec) -> jax.Array:
    """[R, H]: `dpre` times `wi` transposed."""
    dpre, wi, plan, update = operands
    if len(wi) == 1 and update is None:
        return gemm.product(dpre, wi[0], plan.group_sizes, transpose_rhs=True, **spec.gemm)
    return _input_grad_p(operands, spec=spec, call=spec.call)[0]


def _input_grad_results(operands: InputGrad, **_: Any) -> Types:
    dpre, wi = operands[:2]
    return [jax.ShapeDtypeStruct((dpre.shape[0], wi[0].shape[1]), dpre.dtype)]


def _select_input_grad(
    target: Target, operands: InputGrad, *, spec: ExpertsSpec, **_: Any
) -> Choice:
    _, hidden, width = operands.wi[0].shape
    problem = {"k": width, "n": hidden, "four_bit": is_four_bit(operands.wi[0])}
    is_apart = problem["four_bit"] and len(operands.wi) == 2
    obstacle = "a separate gate in 4 bits takes two products" if is_apart else None
    return _select(target, operands.dpre, operands.plan, spec, obstacle, **problem)


def _run_input_grad(
    choice: Choice, results: Types, operands: InputGrad, *, spec: ExpertsSpec, call: Call
) -> Sequence[jax.Array]:
    if choice.kernel == FUSED:
        return ffi.input_grad(results, operands, call)
    dpre, wi, plan, update = operands
    dtype = wide_dtype(dpre.dtype) if len(wi) == 2 else dpre.dtype
    options: dict[str, Any] = {"transpose_rhs": True, "out_dtype": dtype}
    terms = (
        gemm.product(part, matrices, plan.group_sizes, **options, **spec.gemm)
        for part, matrices in zip(jnp.split(dpre, len(wi), axis=1), wi, strict=True)
    )
    rows = _updated(functools.reduce(jnp.add, terms), update, plan, spec, **options)
    return [rows.astype(dpre.dtype)]


_input_grad_p = Primitive(
    "te_experts_input_grad",
    results=_input_grad_results,
    select=_select_input_grad,
    run=_run_input_grad,
)


# The weight gradients.


def weight_grad(
    operands: WeightGrad, spec: ExpertsSpec, *, gather_lhs: bool, dtype: Any, parts: int = 1
) -> tuple[jax.Array, ...]:
    """`initial` plus each group's lhs^T rhs, in `parts` of [E, K, N].

    `initial` and the results have `dtype`, which is the operands' or float32.
    """
    params = {"gather_lhs": gather_lhs, "dtype": jnp.dtype(dtype), "parts": parts}
    return tuple(_weight_grad_p(operands, spec=spec, call=spec.call, **params))


def _weight_grad_results(operands: WeightGrad, *, dtype: Any, parts: int, **_: Any) -> Types:
    lhs, rhs, _initial, plan = operands
    shape = plan.group_sizes.shape[0], lhs.shape[1], rhs.shape[1] // parts
    return [jax.ShapeDtypeStruct(shape, dtype)] * parts


def _select_weight_grad(
    target: Target, operands: WeightGrad, *, spec: ExpertsSpec, **params: Any
) -> Choice:
    _, k, n = _weight_grad_results(operands, **params)[0].shape
    choice = _select(target, operands.lhs, operands.plan, spec, k=k, n=n, is_weight_grad=True)
    remark = "; adds to a total in place" * (operands.initial is not None)
    return dataclasses.replace(choice, reason=choice.reason + remark)


def _run_weight_grad(
    choice: Choice,
    results: Types,
    operands: WeightGrad,
    *,
    spec: ExpertsSpec,
    call: Call,
    gather_lhs: bool,
    dtype: Any,
    parts: int,
) -> Sequence[jax.Array]:
    if choice.kernel == FUSED:
        return ffi.weight_grad(results, operands, gather_lhs, call)
    lhs, rhs, initial, plan = operands
    if gather_lhs:
        lhs = gather_rows(lhs, plan, call=call)
    else:
        rhs = gather_rows(rhs, plan, call=call)
    options = {"num_groups": len(plan.group_sizes), "out_dtype": dtype, **spec.gemm}
    return [
        gemm.weight_grad(lhs, columns, plan.group_sizes, initial=total, **options)
        for columns, total in zip(
            jnp.split(rhs, parts, axis=1), initial or [None] * parts, strict=True
        )
    ]


_weight_grad_p = Primitive(
    "te_experts_weight_grad",
    results=_weight_grad_results,
    select=_select_weight_grad,
    run=_run_weight_grad,
)
