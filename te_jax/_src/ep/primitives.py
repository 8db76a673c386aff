"""The primitives of an exchange of tokens: plan it, send rows, collect their sums.

Sending and collecting are each other's transposes, so a gradient runs the same itinerary backwards
and needs no other communication. Kernels, streams and transport appear only in the lowering.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from te_jax._src.core.arrays import blank_if_debugging, blank_unused
from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, Target
from te_jax._src.core.partitioning import Types
from te_jax._src.core.primitive import Primitive
from te_jax._src.ep import ffi, transports
from te_jax._src.ep.exchange import Exchange
from te_jax._src.ep.layout import Itinerary, Layout


class _Routes(NamedTuple):
    expert_ids: Any  # [T, k]
    rank: Any


class _Cargo(NamedTuple):
    itinerary: Any
    arrays: Any  # A tuple of matrices


def plan(
    expert_ids: jax.Array, layout: Layout, call: Call
) -> tuple[Itinerary, jax.Array, jax.Array]:
    """The itinerary, `expert_ids` with -1 in slots left behind, and this rank's needed slots."""
    routes = _Routes(expert_ids, jax.lax.axis_index(layout.axis_name))
    *fields, kept_ids, needed = _plan_p(routes, call=call, layout=layout)
    return Itinerary(*fields), kept_ids, needed


def send(
    itinerary: Itinerary, *arrays: jax.Array, layout: Layout, call: Call
) -> Sequence[jax.Array]:
    """[T, W] each, of any dtype, to [receive_rows, W]. Only the rows that `arrived` are set."""
    return _MOVES["send"](_Cargo(itinerary, arrays), call=call, layout=layout)


def collect(
    itinerary: Itinerary, *arrays: jax.Array, layout: Layout, call: Call
) -> Sequence[jax.Array]:
    """[receive_rows, W] each, to [T, W]: for each token, the sum of its rows on all ranks."""
    return _MOVES["collect"](_Cargo(itinerary, arrays), call=call, layout=layout)


def arrived(itinerary: Itinerary, layout: Layout) -> jax.Array:
    """[receive_rows]: whether a row holds a token."""
    sizes = itinerary.received[1]
    if layout.strided:
        return (jnp.arange(layout.tokens, dtype=jnp.int32)[None] < sizes[:, None]).ravel()
    return jnp.arange(layout.receive_rows, dtype=jnp.int32) < sizes.sum(dtype=jnp.int32)


_plan_p = Primitive(
    "te_ep_plan",
    results=lambda _, layout, call: ffi.plan_types(layout),
    select=lambda target, _, layout, call: transports.select_planning(target, call),
    run=lambda choice, _, routes, layout, call: Exchange(choice, layout).plan(*routes),
)


# In these rules, `move` is "send" or "collect".


def _results(move: str, cargo: _Cargo, *, call: Call, layout: Layout) -> Types:
    rows = layout.receive_rows if move == "send" else layout.tokens
    return [jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype) for x in cargo.arrays]


def _select(target: Target, cargo: _Cargo, *, call: Call, layout: Layout) -> Choice:
    return transports.select_exchange(target, call, layout)


def _run(
    move: str, choice: Choice, _: Types, cargo: _Cargo, *, call: Call, layout: Layout
) -> Sequence[jax.Array]:
    exchange = Exchange(choice, layout)
    if move == "collect":
        return exchange.collect(*cargo)
    # JAX's debug modes reuse what was compiled without them. A CPU can afford to be ready for that.
    blank = blank_if_debugging if choice.backend == "v2" else blank_unused
    return [blank(x, arrived(cargo.itinerary, layout)) for x in exchange.send(*cargo)]


def _move_some(move: str, itinerary: Itinerary, arrays: Sequence[Any], **params: Any) -> Any:
    """Moves the arrays that are not None, so that a derivative which nobody needs never travels."""
    present, structure = jax.tree.flatten(tuple(arrays))
    moved = _MOVES[move](_Cargo(itinerary, tuple(present)), **params) if present else ()
    return jax.tree.unflatten(structure, moved)


def _jvp(move: str, cargo: _Cargo, tangents: _Cargo, **params: Any) -> tuple[Any, Any]:
    results = _MOVES[move](cargo, **params)
    return results, _move_some(move, cargo.itinerary, tangents.arrays, **params)


def _transpose(reverse: str, cotangents: Any, cargo: _Cargo, **params: Any) -> dict[str, Any]:
    pairs = zip(cargo.arrays, cotangents, strict=True)
    wanted = [cotangent if ad.is_undefined_primal(x) else None for x, cotangent in pairs]
    return {"arrays": _move_some(reverse, cargo.itinerary, wanted, **params)}


_MOVES = {
    move: Primitive(
        f"te_ep_{move}",
        results=functools.partial(_results, move),
        select=_select,
        run=functools.partial(_run, move),
        jvp=functools.partial(_jvp, move),
        transpose=functools.partial(_transpose, reverse),
    )
    for move, reverse in (("send", "collect"), ("collect", "send"))
}
