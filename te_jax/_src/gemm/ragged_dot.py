"""The option `replace_ragged_dot`: lowers `jax.lax.ragged_dot` and its gradients to our kernels."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.interpreters import mlir

from te_jax._src.backends.choice import Choice, announce
from te_jax._src.base import checks, options, versions
from te_jax._src.base.call import Call
from te_jax._src.ops.grouped_gemm import promote, wants_full_precision
from te_jax._src.primitives import grouped_gemm as primitives
from te_jax._src.primitives.primitive import Primitive

# The ranks and the contracting, ragged and group dimensions of ragged_dot and its gradients.
_PRODUCT = ((2, 3, 1), ((1,), (1,)), (0,), (0,))
_TRANSPOSED_PRODUCT = ((2, 3, 1), ((1,), (2,)), (0,), (0,))
_WEIGHT_GRAD = ((2, 2, 1), ((0,), (0,)), (0,), ())


def is_replaced(equation: Any) -> bool:
    return equation.primitive is versions.ragged_dot_p and options.replace_ragged_dot.value


def choose(platform: str, avals: Sequence[Any], call: Call, params: Mapping[str, Any]) -> Choice:
    """The backend of one ragged_dot equation; "jax" if it keeps JAX's own lowering."""
    if why := _why_uncovered(avals, params):
        reason = f"JAX's own lowering: {why}"
        enforced = call.options.enforce_v2_grouped_gemm
        refusal = f"enforce_v2_grouped_gemm is on, but the problem is unsupported: {why}"
        return Choice("jax", reason, is_fallback=True, refusal=refusal if enforced else None)
    equations: list[Any] = jax.make_jaxpr(_replacement(avals, call, params))(*avals).eqns
    (ours,) = (equation for equation in equations if isinstance(equation.primitive, Primitive))
    return ours.primitive.choose(platform, [v.aval for v in ours.invars], **ours.params)


def _form(avals: Sequence[Any], params: Mapping[str, Any]) -> tuple[Any, ...] | None:
    numbers = params["ragged_dot_dimension_numbers"]
    contracting, (batch, _) = numbers.dot_dimension_numbers
    if batch:
        return None
    return (
        tuple(aval.ndim for aval in avals),
        tuple(map(tuple, contracting)),
        tuple(numbers.lhs_ragged_dimensions),
        tuple(numbers.rhs_group_dimensions),
    )


def _why_uncovered(avals: Sequence[Any], params: Mapping[str, Any]) -> str | None:
    lhs, rhs, sizes = avals
    if _form(avals, params) not in (_PRODUCT, _TRANSPOSED_PRODUCT, _WEIGHT_GRAD):
        return f"te_jax does not cover {params['ragged_dot_dimension_numbers']}"
    if params["group_offset"] is not None:
        return "group_offset is supported only by te_jax.grouped_gemm"
    if params.get("reduction_order") is not None:
        return "te_jax does not cover reduction_order"
    try:
        checks.check_limit("rows in lhs", lhs.shape[0], checks.MAX_ROWS)
        checks.check_limit("groups", sizes.shape[0], checks.MAX_GROUPS)
        promote(lhs, rhs, params["preferred_element_type"])
        wants_full_precision(params["precision"] or "default")
    except (TypeError, ValueError) as error:
        return str(error).rstrip(".")
    return None


def _replacement(
    avals: Sequence[Any], call: Call, params: Mapping[str, Any]
) -> Callable[..., jax.Array]:
    form, sharding = _form(avals, params), params.get("out_sharding")
    operand_dtype, kernel_dtype, result_dtype = promote(
        avals[0], avals[1], params["preferred_element_type"]
    )
    if form == _WEIGHT_GRAD:
        function = functools.partial(primitives.weight_grad, num_groups=avals[2].shape[0])
    else:
        function = functools.partial(primitives.product, transpose_rhs=form == _TRANSPOSED_PRODUCT)

    def replacement(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        return function(
            lhs.astype(operand_dtype),
            rhs.astype(operand_dtype),
            checks.as_int32("group_sizes", sizes),
            call=call,
            out_dtype=kernel_dtype,
            # ragged_dot has already applied jax.default_matmul_precision.
            full_precision=wants_full_precision(params["precision"] or "default"),
            out_spec=None if sharding is None else sharding.spec,
        ).astype(result_dtype)

    return replacement


def _lower(platform: str, jax_rule: Any, ctx: Any, *values: Any, **params: Any) -> Any:
    if not options.replace_ragged_dot.value:
        return jax_rule(ctx, *values, **params)
    call = Call.here("ragged_dot", source_info_util.current())
    if _why_uncovered(ctx.avals_in, params):
        announce(choose(platform, ctx.avals_in, call, params), call)
        return jax_rule(ctx, *values, **params)
    replacement = _replacement(ctx.avals_in, call, params)
    return mlir.lower_fun(replacement, multiple_results=False)(ctx, *values)


versions.require_devices_while(lambda: options.replace_ragged_dot.value, versions.ragged_dot_p)
for _platform in ("cpu", "cuda"):
    _entry = versions.registered_lowering(versions.ragged_dot_p, _platform)
    _rule = functools.partial(_lower, _platform, _entry.rule)
    mlir.register_lowering(versions.ragged_dot_p, _rule, _platform, inline=_entry.inline)
