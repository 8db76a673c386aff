"""The primitives of an exchange of tokens: plan it, send rows, collect their sums.

Sending and collecting are each other's transposes, so a gradient runs the same plan backwards and
needs no other communication. Kernels, streams and transport appear only in the lowering.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from te_jax._src.backends import ep_kernels, ep_select
from te_jax._src.backends.choice import Choice, Target
from te_jax._src.backends.ep_exchange import Exchange
from te_jax._src.backends.ep_layout import Layout, Plan
from te_jax._src.base.call import Call
from te_jax._src.primitives.primitive import Primitive

_PLAN_FIELDS = len(Plan._fields)


def plan(expert_ids: jax.Array, layout: Layout, call: Call) -> tuple[Plan, jax.Array, jax.Array]:
    """The plan, `expert_ids` with -1 in slots that stay behind, and this rank's needed slots."""
    rank = jax.lax.axis_index(layout.axis_name)
    *fields, kept_ids, needed = plan_p(expert_ids, rank, call=call, layout=layout)
    return Plan(*fields), kept_ids, needed


def send(plan: Plan, *arrays: jax.Array, layout: Layout, call: Call) -> Sequence[jax.Array]:
    """[T, W] each, of any dtype, to [receive_rows, W]. Only the rows that `arrived` are set."""
    return send_p(*plan, *arrays, call=call, layout=layout)


def collect(plan: Plan, *arrays: jax.Array, layout: Layout, call: Call) -> Sequence[jax.Array]:
    """[receive_rows, W] each, to [T, W]: for each token, the sum of its rows on all ranks."""
    return collect_p(*plan, *arrays, call=call, layout=layout)


def arrived(plan: Plan, layout: Layout) -> jax.Array:
    """[receive_rows]: whether a row holds a token."""
    sizes = plan.received[1]
    if layout.strided:
        return (jnp.arange(layout.tokens) < sizes[:, None]).ravel()
    return jnp.arange(layout.receive_rows) < sizes.sum()


def _split(operands: Sequence[Any]) -> tuple[Plan, Sequence[Any]]:
    return Plan(*operands[:_PLAN_FIELDS]), operands[_PLAN_FIELDS:]


def _with_rows(rows: int, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype) for x in _split(operands)[1]]


def _select(target: Target, *types: Any, call: Call, layout: Layout) -> Choice:
    return ep_select.select_exchange(target, call, layout, types[0].sharding.mesh.size)


plan_p = Primitive(
    "te_ep_plan",
    results=lambda *_, layout, call: ep_kernels.plan_types(layout),
    select=lambda target, *_, layout, call: ep_select.select_planning(target, call),
    run=lambda choice, _, *operands, layout, call: Exchange(choice, layout).plan(*operands),
)
send_p = Primitive(
    "te_ep_send",
    results=lambda *types, layout, call: _with_rows(layout.receive_rows, types),
    select=_select,
    run=lambda choice, _, *operands, layout, call: Exchange(choice, layout).send(*_split(operands)),
)
collect_p = Primitive(
    "te_ep_collect",
    results=lambda *types, layout, call: _with_rows(layout.tokens, types),
    select=_select,
    run=lambda choice, _, *operands, layout, call: Exchange(choice, layout).collect(
        *_split(operands)
    ),
)


def _move_some(
    primitive: Primitive, plan: Plan, arrays: Sequence[Any], wanted: Sequence[bool], **params: Any
) -> list[jax.Array | None]:
    """Moves the wanted arrays, so that a derivative which nobody needs never travels."""
    chosen = [x for x, is_wanted in zip(arrays, wanted, strict=True) if is_wanted]
    moved = iter(primitive(*plan, *chosen, **params) if chosen else ())
    return [next(moved) if is_wanted else None for is_wanted in wanted]


def _jvp(
    primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[jax.Array], list[Any]]:
    results = primitive(*primals, **params)
    tangents = _split(tangents)[1]
    wanted = [type(tangent) is not ad.Zero for tangent in tangents]
    moved = _move_some(primitive, _split(primals)[0], tangents, wanted, **params)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, [zero if x is None else x for x, zero in zip(moved, zeros, strict=True)]


def _transpose(
    reverse: Primitive, cotangents: Sequence[Any], *operands: Any, call: Call, **params: Any
) -> list[jax.Array | None]:
    plan, arrays = _split(operands)
    wanted = [
        ad.is_undefined_primal(x) and type(cotangent) is not ad.Zero
        for x, cotangent in zip(arrays, cotangents, strict=True)
    ]
    moved = _move_some(reverse, plan, cotangents, wanted, call=call.backward(), **params)
    return [*[None] * _PLAN_FIELDS, *moved]


for _forward, _reverse in (send_p, collect_p), (collect_p, send_p):
    ad.primitive_jvps[_forward] = functools.partial(_jvp, _forward)
    ad.primitive_transposes[_forward] = functools.partial(_transpose, _reverse)
