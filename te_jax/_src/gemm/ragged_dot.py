"""The option `replace_ragged_dot`: lowers `jax.lax.ragged_dot` and its gradients to our kernels."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.interpreters import mlir

from te_jax._src.core import checks, options, versions
from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, announce
from te_jax._src.core.dtypes import wants_full_precision
from te_jax._src.core.primitive import Primitive
from te_jax._src.gemm import primitives as primitives
from te_jax._src.gemm.api import promote

# The ranks and the contracting, ragged and group dimensions of ragged_dot and its gradients.
_PRODUCT = ((2, 3, 1), ((1,), (1,)), (0,), (0,))
_TRANSPOSED_PRODUCT = ((2, 3, 1), ((1,), (2,)), (0,), (0,))
_WEIGHT_GRAD = ((2, 2, 1), ((0,), (0,)), (0,), ())
_STACKED = {p: p.stacked() for p in (primitives.product_p, primitives.weight_grad_p)}


def is_replaced(equation: Any) -> bool:
    return options.replace_ragged_dot.value and equation.primitive is versions.ragged_dot_p()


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
    """That of one example, if there is one leading batch dimension, as `vmap` makes."""
    numbers = params["ragged_dot_dimension_numbers"]
    contracting, batch = numbers.dot_dimension_numbers
    stacked = len(batch[0])
    if stacked and tuple(map(tuple, batch)) != ((0,), (0,)):
        return None

    def of_one(dims: Sequence[int]) -> tuple[int, ...]:
        return tuple(dim - stacked for dim in dims)

    return (
        of_one([aval.ndim for aval in avals]),
        tuple(map(of_one, contracting)),
        of_one(numbers.lhs_ragged_dimensions),
        of_one(numbers.rhs_group_dimensions),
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
        checks.check_limit("rows in lhs", lhs.shape[-2], checks.MAX_ROWS)
        checks.check_limit("groups", sizes.shape[-1], checks.MAX_GROUPS)
        # An integer operand would be widened whole, in every call.
        checks.check_float_dtype("lhs", lhs.dtype)
        checks.check_float_dtype("rhs", rhs.dtype)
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
    is_stacked, spec = avals[2].ndim == 2, None if sharding is None else sharding.spec
    primitive = primitives.weight_grad_p if form == _WEIGHT_GRAD else primitives.product_p
    own: dict[str, Any] = {"transpose_rhs": form == _TRANSPOSED_PRODUCT}
    if form == _WEIGHT_GRAD:
        own = {"num_groups": avals[2].shape[-1]}
    # ragged_dot puts a weight gradient's groups ahead of its batch.
    groups_first = is_stacked and form == _WEIGHT_GRAD
    if spec is not None and groups_first:
        groups, batch, *rest = list(spec.partitions) + [None] * (4 - len(spec.partitions))
        spec = spec.update(partitions=(batch, groups, *rest))

    def replacement(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        sizes = checks.as_int32("group_sizes", sizes)
        (result,) = (_STACKED[primitive] if is_stacked else primitive)(
            primitives.Operands(lhs.astype(operand_dtype), rhs.astype(operand_dtype), sizes),
            call=call,
            out_dtype=np.dtype(kernel_dtype),
            # ragged_dot has already applied jax.default_matmul_precision.
            full_precision=wants_full_precision(params["precision"] or "default"),
            out_specs=None if spec is None else (spec,),
            **own,
        )
        return (result.swapaxes(0, 1) if groups_first else result).astype(result_dtype)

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


@functools.cache
def _take_over_lowering() -> None:
    """Runs when the option is first turned on. Whenever it is off again, JAX's rules apply."""
    primitive = versions.ragged_dot_p()
    entries = {p: versions.registered_lowering(primitive, p) for p in ("cpu", "cuda")}
    versions.require_devices_while(lambda: options.replace_ragged_dot.value, primitive)
    for platform, entry in entries.items():
        rule = functools.partial(_lower, platform, entry.rule)
        mlir.register_lowering(primitive, rule, platform, inline=entry.inline)


options.replace_ragged_dot.when_on(_take_over_lowering)
