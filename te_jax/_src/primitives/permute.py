"""The sort, and the three products that move rows between token order and expert order.

`gather_rows`, `sum_slots` and `slot_dots` are the partial derivatives of one trilinear form, the
sum over used slots of weight * <token, row>. So each one's transposes are the other two.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from te_jax._src.backends import routing
from te_jax._src.backends.routing import is_absent, or_absent
from te_jax._src.base.activations import wide_dtype
from te_jax._src.base.call import Call
from te_jax._src.base.plan import ROUTING_NAME, Plan
from te_jax._src.primitives.partitioning import Split, Types
from te_jax._src.primitives.primitive import Primitive


def sort_slots(expert_ids: jax.Array, num_experts: int, *, call: Call) -> Plan:
    """The plan that sorts the slots of int32 `expert_ids` [T, k] by expert, stably."""
    plan = Plan(*sort_p(expert_ids, num_experts=num_experts, call=call))
    return checkpoint_name(plan, ROUTING_NAME)


def gather_rows(
    x: jax.Array, plan: Plan, weights: jax.Array | None = None, *, call: Call
) -> jax.Array:
    """Each row's token of `x` [T, H], times its slot's weight: [R, H], zero where unused."""
    return gather_p(x, _weights(weights, x), plan.row_slots, plan.slot_rows, call=call)[0]


def sum_slots(
    rows: jax.Array,
    plan: Plan,
    weights: jax.Array | None = None,
    initial: jax.Array | None = None,
    *,
    call: Call,
) -> jax.Array:
    """The weighted sum of each token's `rows` [R, H]: [T, H], added in place to any `initial`."""
    operands = rows, _weights(weights, rows), plan.row_slots, plan.slot_rows
    return sum_p(*operands, or_absent(initial, rows.dtype), call=call)[0]


def slot_dots(rows: jax.Array, x: jax.Array, plan: Plan, *, call: Call) -> jax.Array:
    """The dot product of each slot's row with its token of `x`: [T, k], zero where unused."""
    return dots_p(rows, x, plan.row_slots, plan.slot_rows, call=call)[0]


def _weights(weights: jax.Array | None, like: jax.Array) -> jax.Array:
    return or_absent(weights, wide_dtype(like.dtype))


def _sort_results(expert_ids: Any, *, num_experts: int, call: Call) -> Types:
    shapes = (num_experts,), (expert_ids.size,), expert_ids.shape
    return [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]


def _split_columns(*dims: str, result: str) -> Any:
    def split(*operands: Any, call: Call) -> Split:
        names = ("" if is_absent(x) else d for x, d in zip(operands, dims, strict=True))
        return Split(f"{','.join(names)}->{result}", letters="h")

    return split


sort_p = Primitive(
    "te_sort_slots", results=_sort_results, select=routing.select, run=routing.sort_slots
)
gather_p = Primitive(
    "te_gather_rows",
    results=lambda x, weights, row_slots, slot_rows, call: [
        jax.ShapeDtypeStruct((row_slots.shape[0], x.shape[1]), x.dtype)
    ],
    select=routing.select,
    run=routing.gather_rows,
    split=_split_columns("_h", "__", "_", "__", result="_h"),
)
sum_p = Primitive(
    "te_sum_slots",
    results=lambda rows, weights, row_slots, slot_rows, initial, call: [
        jax.ShapeDtypeStruct((slot_rows.shape[0], rows.shape[1]), rows.dtype)
    ],
    select=routing.select,
    run=routing.sum_slots,
    split=_split_columns("_h", "__", "_", "__", "_h", result="_h"),
)
dots_p = Primitive(
    "te_slot_dots",
    results=lambda rows, x, row_slots, slot_rows, call: [
        jax.ShapeDtypeStruct(slot_rows.shape, wide_dtype(x.dtype))
    ],
    select=routing.select,
    run=routing.slot_dots,
    split=_split_columns("_h", "_h", "_", "__", result="__"),
)


def _bilinear_jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    (a, b, *rest), (da, db, *rest_tangents) = primals, tangents
    results = primitive(*primals, **params)
    terms = []
    if primitive is sum_p and not is_absent(rest[-1]):
        rest[-1] = or_absent(None, a.dtype)
        terms.append(ad.instantiate_zeros(rest_tangents[-1]))
    if not isinstance(da, ad.Zero):
        terms += primitive(da, b, *rest, **params)
    if not isinstance(db, ad.Zero) and not is_absent(b):
        terms += primitive(a, db, *rest, **params)
    zero = ad.Zero(jax.typeof(results[0]).to_tangent_aval())
    return results, [functools.reduce(jnp.add, terms) if terms else zero]


def _transpose(
    roles: Sequence[str], cotangents: Any, *operands: Any, call: Call, out_specs: Any
) -> list[Any]:
    """`roles` says which of tokens, weights and rows the two operands and the result are."""
    wanted = 0 if ad.is_undefined_primal(operands[0]) else 1
    gradients: list[Any] = [None] * len(operands)
    if isinstance(cotangents[0], ad.Zero):
        return gradients
    known = {roles[1 - wanted]: operands[1 - wanted], roles[2]: cotangents[0]}
    plan, aval = operands[2:4], operands[wanted].aval
    params: dict[str, Any] = {"call": call.backward(), "out_specs": (aval.sharding.spec,)}
    if roles[wanted] == "rows":
        result = gather_p(known["tokens"], known["weights"], *plan, **params)
    elif roles[wanted] == "tokens":
        nothing = or_absent(None, aval.dtype)
        result = sum_p(known["rows"], known["weights"], *plan, nothing, **params)
    else:
        result = dots_p(known["rows"], known["tokens"], *plan, **params)
    (gradients[wanted],) = result
    return gradients


for _primitive, _roles in (
    (gather_p, ("tokens", "weights", "rows")),
    (sum_p, ("rows", "weights", "tokens")),
    (dots_p, ("rows", "tokens", "weights")),
):
    ad.primitive_jvps[_primitive] = functools.partial(_bilinear_jvp, _primitive)
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _roles)
