"""The three stages of the experts that read tokens in place.

Each is one fused kernel where the selection function allows, and otherwise the same maths composed
from a gather, a grouped GEMM and plain JAX. Rows past the last group of a result hold anything.
The primitives' last three operands are the fields of a `Plan`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from te_jax._src.backends import experts as fused
from te_jax._src.backends.choice import Choice, Target
from te_jax._src.backends.routing import is_absent, or_absent, or_none
from te_jax._src.backends.routing_reference import take
from te_jax._src.backends.select import Problem
from te_jax._src.base import versions
from te_jax._src.base.activations import (
    BUILT_IN,
    Activation,
    ActivationName,
    activate,
    wide_dtype,
    widen,
)
from te_jax._src.base.call import Call
from te_jax._src.base.plan import Plan
from te_jax._src.primitives import grouped_gemm
from te_jax._src.primitives.partitioning import Types
from te_jax._src.primitives.permute import gather_rows
from te_jax._src.primitives.primitive import Primitive


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """All that is static about one use of the experts."""

    activation: Activation
    weight_input: bool
    fp8: bool
    full_precision: bool
    call: Call

    @property
    def gemm(self) -> dict[str, Any]:
        """The parameters that every product takes."""
        return {"call": self.call, "full_precision": self.full_precision}

    def backward(self) -> "ExpertsSpec":
        return dataclasses.replace(self, call=self.call.backward())


def up(
    x: jax.Array,
    wi: jax.Array,
    bi: jax.Array | None,
    input_weights: jax.Array | None,
    plan: Plan,
    spec: ExpertsSpec,
    *,
    keep_preactivation: bool,
) -> Sequence[jax.Array]:
    """Activations [R, F] and, if kept, pre-activations [R, W], from tokens [T, H]."""
    operands = x, wi, or_absent(bi, x.dtype), or_absent(input_weights, wide_dtype(x.dtype))
    params = {"activation": spec.activation, "keep_preactivation": keep_preactivation, **spec.gemm}
    if callable(spec.activation):
        # A caller's function may close over tracers, which a primitive's parameter must not.
        return _composed_up(*operands, plan, **params)
    return up_p(*operands, *jax.tree.leaves(plan), **params)


def down_grad(
    dy: jax.Array,
    wo: jax.Array,
    preactivation: jax.Array,
    weights: jax.Array | None,
    plan: Plan,
    spec: ExpertsSpec,
) -> Sequence[jax.Array]:
    """Takes `dy` [T, H] back through the weighted sum, the down product and the activation.

    Returns the pre-activations' gradient [R, W], the weighted activations [R, F], and the gradient
    of each row's weight [R].
    """
    operands = dy, wo, preactivation, or_absent(weights, wide_dtype(dy.dtype))
    return down_grad_p(*operands, *jax.tree.leaves(plan), activation=spec.activation, **spec.gemm)


def weight_grad(
    lhs: jax.Array,
    rhs: jax.Array,
    initial: jax.Array | None,
    plan: Plan,
    spec: ExpertsSpec,
    *,
    gather_lhs: bool,
) -> jax.Array:
    """`initial` plus each group's lhs^T rhs: [E, K, N]. The gathered operand has a row a token."""
    operands = lhs, rhs, or_absent(initial, lhs.dtype), *jax.tree.leaves(plan)
    return weight_grad_p(*operands, gather_lhs=gather_lhs, **spec.gemm)[0]


def _select(
    target: Target,
    like: Any,
    plan: Sequence[Any],
    k: int,
    n: int,
    *,
    call: Call,
    full_precision: bool,
    has_bias: bool = False,
    **_: Any,
) -> Choice:
    sizes, row_slots, slot_rows = plan
    problem = Problem(
        m=row_slots.shape[0],
        k=k,
        n=n,
        groups=sizes.shape[0],
        dtype=like.dtype,
        out_dtype=like.dtype,
        full_precision=full_precision,
        has_bias=has_bias,
    )
    return fused.select_stage(problem, slot_rows.shape[0], target, call)


# The up product and the activation.


def _expert_size(wi: Any, activation: str) -> int:
    return wi.shape[2] // BUILT_IN[activation].inputs


def _up_results(
    x: Any, wi: Any, *rest: Any, activation: str, keep_preactivation: bool, **_: Any
) -> Types:
    widths = [_expert_size(wi, activation), wi.shape[2]][: 1 + keep_preactivation]
    return [jax.ShapeDtypeStruct((rest[-2].shape[0], width), x.dtype) for width in widths]


def _select_up(target: Target, x: Any, wi: Any, bi: Any, *rest: Any, **params: Any) -> Choice:
    # The kernel loads the gate and up halves apart, so it is F that must suit it.
    n = _expert_size(wi, params["activation"])
    return _select(target, x, rest[-3:], x.shape[1], n, has_bias=not is_absent(bi), **params)


def _composed_up(
    x: jax.Array,
    wi: jax.Array,
    bi: jax.Array,
    input_weights: jax.Array,
    plan: Plan,
    *,
    activation: Activation,
    keep_preactivation: bool,
    **gemm: Any,
) -> Sequence[jax.Array]:
    rows = gather_rows(x, plan, or_none(input_weights), call=gemm["call"])
    preactivation = grouped_gemm.product(rows, wi, plan.group_sizes, bias=or_none(bi), **gemm)
    return [activate(activation, preactivation), preactivation][: 1 + keep_preactivation]


def _run_up(choice: Choice, results: Types, *operands: Any, **params: Any) -> Sequence[jax.Array]:
    (x, wi, bi, input_weights), plan = operands[:-3], Plan(*operands[-3:])
    if choice.kernel != fused.FUSED:
        return _composed_up(x, wi, bi, input_weights, plan, **params)
    return fused.up(results, x, wi, bi, input_weights, plan, params["activation"], params["call"])


def drop_unused_preactivation(used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    """Spares the store where remat or a loop has left the pre-activations unread."""
    if not any(used):
        return [False] * len(eqn.invars), None
    if eqn.params["keep_preactivation"] and not used[-1]:
        params = {**eqn.params, "keep_preactivation": False}
        eqn = eqn.replace(outvars=eqn.outvars[:-1], params=params)
    return [True] * len(eqn.invars), eqn


up_p = Primitive("te_experts_up", results=_up_results, select=_select_up, run=_run_up)
versions.register_dce_rule(up_p, drop_unused_preactivation)


# The gradient of the down product and the activation.


def _down_grad_results(dy: Any, wo: Any, preactivation: Any, *_: Any, **__: Any) -> Types:
    rows = preactivation.shape[0]
    return [
        jax.ShapeDtypeStruct(preactivation.shape, dy.dtype),
        jax.ShapeDtypeStruct((rows, wo.shape[1]), dy.dtype),
        jax.ShapeDtypeStruct((rows,), wide_dtype(dy.dtype)),
    ]


def _select_down_grad(target: Target, dy: Any, wo: Any, *rest: Any, **params: Any) -> Choice:
    return _select(target, dy, rest[-3:], wo.shape[2], wo.shape[1], **params)


def activation_grads(
    grad: jax.Array,
    preactivation: jax.Array,
    weights: jax.Array | None,
    plan: Plan,
    activation: Activation,
) -> Sequence[jax.Array]:
    """`down_grad`'s results from `grad` [R, F], the activations' gradient for weights of one."""
    dtype, grad = grad.dtype, widen(grad)
    activations, pull_back = jax.vjp(functools.partial(activate, activation), widen(preactivation))
    weight = 1 if weights is None else take(weights.ravel(), plan.row_slots)[:, None]
    return [
        pull_back(weight * grad)[0].astype(dtype),
        (weight * activations).astype(dtype),
        (grad * activations).sum(1),
    ]


def _run_down_grad(
    choice: Choice, results: Types, *operands: Any, activation: ActivationName, **gemm: Any
) -> Sequence[jax.Array]:
    (dy, wo, preactivation, weights), plan, call = operands[:-3], Plan(*operands[-3:]), gemm["call"]
    if choice.kernel == fused.FUSED:
        return fused.down_grad(results, dy, wo, preactivation, weights, plan, activation, call)
    rows = gather_rows(dy, plan, call=call)
    grad = grouped_gemm.product(rows, wo, plan.group_sizes, transpose_rhs=True, **gemm)
    return activation_grads(grad, preactivation, or_none(weights), plan, activation)


down_grad_p = Primitive(
    "te_experts_down_grad", results=_down_grad_results, select=_select_down_grad, run=_run_down_grad
)


# The weight gradients.


def _weight_grad_results(lhs: Any, rhs: Any, initial: Any, sizes: Any, *_: Any, **__: Any) -> Types:
    return [jax.ShapeDtypeStruct((sizes.shape[0], lhs.shape[1], rhs.shape[1]), lhs.dtype)]


def _select_weight_grad(target: Target, lhs: Any, rhs: Any, *rest: Any, **params: Any) -> Choice:
    return _select(target, lhs, rest[-3:], lhs.shape[1], rhs.shape[1], **params)


def _run_weight_grad(
    choice: Choice, results: Types, *operands: Any, gather_lhs: bool, **gemm: Any
) -> Sequence[jax.Array]:
    (lhs, rhs, initial), plan, call = operands[:-3], Plan(*operands[-3:]), gemm["call"]
    if choice.kernel == fused.FUSED:
        return fused.weight_grad(results, lhs, rhs, initial, plan, gather_lhs, call)
    if gather_lhs:
        lhs = gather_rows(lhs, plan, call=call)
    else:
        rhs = gather_rows(rhs, plan, call=call)
    sizes = plan.group_sizes
    return [
        grouped_gemm.weight_grad(
            lhs, rhs, sizes, initial=or_none(initial), num_groups=sizes.shape[0], **gemm
        )
    ]


weight_grad_p = Primitive(
    "te_experts_weight_grad",
    results=_weight_grad_results,
    select=_select_weight_grad,
    run=_run_weight_grad,
)
