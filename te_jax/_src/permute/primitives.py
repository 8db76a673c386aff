"""The sort, and the three products that move rows between token order and expert order.

`gather_rows`, `sum_slots` and `slot_dots` are the partial derivatives of one trilinear form, the
sum over used slots of weight * <token, row>. So each one's transposes are the other two.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, select_native
from te_jax._src.core.dtypes import wide_dtype
from te_jax._src.core.partitioning import Partitioning, Types
from te_jax._src.core.primitive import Primitive, sum_of
from te_jax._src.core.remat import ROUTING_NAME
from te_jax._src.permute import ffi, reference
from te_jax._src.permute.plan import Plan


class _Ids(NamedTuple):
    expert_ids: Any  # [T, k]


class _Form(NamedTuple):
    """The operands of the three products. The factor that a product computes is None."""

    row_slots: Any  # As in a Plan
    slot_rows: Any
    tokens: Any = None  # [T, H]
    rows: Any = None  # [R, H]
    weights: Any = None  # [T, k]; where it is not the result, None stands for ones
    initial: Any = None  # [T, H], which `sum_slots` adds to


def sort_slots(expert_ids: jax.Array, num_experts: int, *, call: Call) -> Plan:
    """The plan that sorts the slots of int32 `expert_ids` [T, k] by expert, stably."""
    plan = Plan(*sort_p(_Ids(expert_ids), num_experts=num_experts, call=call))
    return call.named(plan, ROUTING_NAME)


def gather_rows(
    x: jax.Array, plan: Plan, weights: jax.Array | None = None, *, call: Call
) -> jax.Array:
    """Each row's token of `x` [T, H], times its slot's weight: [R, H], zero where unused."""
    form = _Form(plan.row_slots, plan.slot_rows, tokens=x, weights=_widened(weights, x))
    return _PRODUCTS["rows"](form, call=call)[0]


def sum_slots(
    rows: jax.Array,
    plan: Plan,
    weights: jax.Array | None = None,
    initial: jax.Array | None = None,
    *,
    call: Call,
) -> jax.Array:
    """The weighted sum of each token's `rows` [R, H]: [T, H], added to any `initial`.

    The result has the dtype of `initial`, and takes its place in memory if that is the rows' too.
    """
    if initial is not None and initial.dtype != rows.dtype:
        return initial + sum_slots(rows, plan, weights, call=call).astype(initial.dtype)
    form = _Form(plan.row_slots, plan.slot_rows, None, rows, _widened(weights, rows), initial)
    return _PRODUCTS["tokens"](form, call=call)[0]


def slot_dots(rows: jax.Array, x: jax.Array, plan: Plan, *, call: Call) -> jax.Array:
    """The dot product of each slot's row with its token of `x`: [T, k], zero where unused."""
    form = _Form(plan.row_slots, plan.slot_rows, tokens=x, rows=rows)
    return _PRODUCTS["weights"](form, call=call)[0]


def row_dots(a: jax.Array, b: jax.Array, *, call: Call) -> jax.Array:
    """The dot products [R] of the rows of two [R, W] arrays, summed in an order that is ours."""
    rows = jnp.arange(a.shape[0], dtype=jnp.int32)
    return _PRODUCTS["weights"](_Form(rows, rows[:, None], tokens=b, rows=a), call=call)[0][:, 0]


def _widened(weights: jax.Array | None, like: jax.Array) -> jax.Array | None:
    return None if weights is None else weights.astype(wide_dtype(like.dtype))


def _sort_results(ids: _Ids, *, num_experts: int, call: Call) -> Types:
    shapes = (num_experts,), (ids.expert_ids.size,), ids.expert_ids.shape
    return [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]


def _run_sort(
    choice: Choice, results: Types, ids: _Ids, *, num_experts: int, call: Call
) -> Sequence[jax.Array]:
    if choice.backend == "reference":
        return reference.sort_slots(ids.expert_ids, num_experts)
    return ffi.sort_slots(choice.backend, results, ids.expert_ids)


sort_p = Primitive("te_sort_slots", results=_sort_results, select=select_native, run=_run_sort)


# In these rules, `factor` names the one that the product computes.


def _results(factor: str, form: _Form, *, call: Call) -> Types:
    given = form.rows if form.tokens is None else form.tokens
    if factor == "weights":
        return [jax.ShapeDtypeStruct(form.slot_rows.shape, wide_dtype(given.dtype))]
    index = form.row_slots if factor == "rows" else form.slot_rows
    return [jax.ShapeDtypeStruct((index.shape[0], given.shape[1]), given.dtype)]


def _run(
    factor: str, choice: Choice, results: Types, form: _Form, *, call: Call
) -> Sequence[jax.Array]:
    name, *arguments = {
        "rows": ("gather_rows", form.tokens, form.row_slots, form.weights, form.slot_rows.shape[1]),
        "tokens": ("sum_slots", form.rows, form.slot_rows, form.weights, form.initial),
        "weights": ("slot_dots", form.rows, form.tokens, form.slot_rows),
    }[factor]
    if choice.backend == "reference":
        return [getattr(reference, name)(*arguments)]
    return getattr(ffi, name)(choice.backend, results, *arguments)


def _partition(factor: str, form: _Form, *, call: Call) -> Partitioning:
    """The sort is one for all tokens, so only H can be split."""
    dims = {"tokens": "_h", "rows": "_h", "initial": "_h"}
    return Partitioning.of(form, dims, dims.get(factor, "__"), letters="h")


def _jvp(factor: str, form: _Form, tangents: _Form, **params: Any) -> tuple[Any, Any]:
    product = _PRODUCTS[factor]
    results = product(form, **params)
    terms = [] if tangents.initial is None else [tangents.initial]
    for name in _PRODUCTS:
        if (tangent := getattr(tangents, name)) is not None:
            terms += product(form._replace(initial=None, **{name: tangent}), **params)
    return results, [sum_of(terms)]


def _transpose(factor: str, cotangents: Any, form: _Form, *, call: Call) -> dict[str, jax.Array]:
    (wanted,) = (name for name in _PRODUCTS if ad.is_undefined_primal(getattr(form, name)))
    known = form._replace(initial=None, **{wanted: None, factor: cotangents[0]})
    spec = getattr(form, wanted).aval.sharding.spec
    return {wanted: _PRODUCTS[wanted](known, call=call, out_specs=(spec,))[0]}


def _product(name: str, factor: str) -> Primitive:
    return Primitive(
        name,
        results=functools.partial(_results, factor),
        select=select_native,
        run=functools.partial(_run, factor),
        partition=functools.partial(_partition, factor),
        jvp=functools.partial(_jvp, factor),
        transpose=functools.partial(_transpose, factor),
    )


_PRODUCTS = {
    "tokens": _product("te_sum_slots", "tokens"),
    "rows": _product("te_gather_rows", "rows"),
    "weights": _product("te_slot_dots", "weights"),
}
