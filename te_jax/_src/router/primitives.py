"""The routing primitive and its derivative.

Logits have any leading axes. The first `kept` of those keep sums of their own, as the examples of
a `vmap` or the sequences of a batch do, and the sums run over the others.
"""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_jax._src.core.call import Call
from te_jax._src.core.checks import MAX_ROWS
from te_jax._src.core.choice import Choice, Target, select_native
from te_jax._src.core.partitioning import Partitioning, Types
from te_jax._src.core.primitive import Primitive
from te_jax._src.core.remat import ROUTING_NAME
from te_jax._src.router import ffi, reference
from te_jax._src.router.config import RouterConfig
from te_jax._src.router.reference import Sums
from te_jax._src.router.scores import SCORES


class Operands(NamedTuple):
    logits: Any  # [..., E] float32
    bias: Any  # [E] float32, or None
    mask: Any  # [...] bool, or None
    given_ids: Any  # [..., k] int32 that replace the choice, or None


def choose_experts(
    operands: Operands, router: RouterConfig, call: Call, kept: int = 0
) -> tuple[jax.Array, jax.Array, Sums]:
    """Expert ids [..., k], weights [..., k] and the sums."""
    ids, weights, *sums = route_p(operands, router=router, kept=kept, call=call)
    return ids, weights, Sums(*sums)


def _results(operands: Operands, *, router: RouterConfig, kept: int, call: Call) -> Types:
    *tokens, num_experts = operands.logits.shape
    return [
        jax.ShapeDtypeStruct((*tokens, router.top_k), jnp.int32),
        jax.ShapeDtypeStruct((*tokens, router.top_k), jnp.float32),
        jax.ShapeDtypeStruct((*tokens[:kept], num_experts), jnp.int32),
        jax.ShapeDtypeStruct((*tokens[:kept], num_experts), jnp.float32),
        jax.ShapeDtypeStruct(tokens[:kept], jnp.float32),
    ]


def _partition(operands: Operands, *, kept: int, **_: Any) -> Partitioning:
    tokens = string.ascii_lowercase[: operands.logits.ndim - 1]
    dims = {"logits": f"{tokens}_", "mask": tokens, "given_ids": f"{tokens}_"}
    apart = tokens[:kept]
    return Partitioning.of(operands, dims, f"{tokens}_,{tokens}_,{apart}_,{apart}_,{apart}", tokens)


def _select(target: Target, operands: Operands, *, call: Call, **_: Any) -> Choice:
    choice = select_native(target, call=call)
    if operands.given_ids is None:
        return choice
    return Choice(choice.backend, "the ids are given, so XLA's own operations weigh them")


def _run(
    choice: Choice,
    results: Types,
    operands: Operands,
    *,
    router: RouterConfig,
    kept: int,
    call: Call,
) -> list[jax.Array]:
    *leading, num_experts = operands.logits.shape
    tokens = math.prod(leading)
    logits, bias = operands.logits.reshape(tokens, num_experts), operands.bias
    mask = None if operands.mask is None else operands.mask.reshape(tokens)
    sums = None
    if operands.given_ids is not None:
        given_ids = operands.given_ids.reshape(tokens, router.top_k)
        in_order = call.options.batch_invariant
        ids, weights = reference.weigh(logits, given_ids, mask, router, in_order=in_order)
    elif choice.backend == "reference":
        ids, weights = reference.route(logits, bias, mask, router)
    else:
        ids, weights, sums = ffi.route(choice.backend, logits, bias, mask, router)
    ids, weights = ids.reshape(results[0].shape), weights.reshape(results[1].shape)
    if kept or sums is None:  # The kernels sum over all their tokens.
        sums = reference.sums(operands.logits, ids, operands.mask, router, kept)
    return [ids, weights, *sums]


def _batch(
    axis_data: Any, operands: Operands, dims: Operands, *, kept: int, out_specs: Any, **params: Any
) -> Any:
    """With one bias for all, the examples are one more leading axis."""
    size = axis_data.size * math.prod(operands.logits.shape[:-1]) * params["router"].top_k
    too_many = not jax.export.is_symbolic_dim(size) and size > MAX_ROWS
    if dims.bias is not None or dims.logits is None or axis_data.explicit_mesh_axis or too_many:
        return None

    def in_front(array: Any, dim: int | None) -> Any:
        if array is None:
            return None
        return (
            jax.lax.broadcast(array, [axis_data.size])
            if dim is None
            else jnp.moveaxis(array, dim, 0)
        )

    stacked = Operands(*map(in_front, operands._replace(bias=None), dims))
    outputs = route_p(stacked._replace(bias=operands.bias), kept=kept + 1, **params)
    return outputs, [0] * len(outputs)


# The derivative. Each tangent is worked out anew from the logits, with masked tokens set to zero.


def _pick(values: jax.Array, ids: jax.Array) -> jax.Array:
    """`values[t, ids[t, j]]`, in a form whose transpose is one pass over [T, E], not a scatter."""

    def at_once(values: jax.Array, ids: jax.Array) -> jax.Array:
        experts = jnp.expand_dims(jnp.arange(values.shape[-1], dtype=ids.dtype), range(ids.ndim))
        return jnp.where(ids[..., None] == experts, values[..., None, :], 0).sum(-1)

    def slot_by_slot(values: jax.Array, ids: jax.Array) -> jax.Array:
        slots = jnp.split(ids, ids.shape[-1], axis=-1)
        return jnp.concatenate([at_once(values, slot) for slot in slots], axis=-1)

    # XLA's CPU compiler would store all of [T, k, E], and its GPU compiler launch a copy a slot.
    return jax.lax.platform_dependent(values, ids, cuda=at_once, default=slot_by_slot)


def _relative(shares: jax.Array, log_tangent: jax.Array) -> jax.Array:
    """The tangent of the logarithms of `shares`, which are scores divided by their sum."""
    return log_tangent - (shares * log_tangent).sum(-1, keepdims=True)


def _log_tangent(router: RouterConfig, logits: jax.Array, tangent: jax.Array) -> jax.Array:
    slope = SCORES[router.score].log_slope
    return tangent if slope is None else slope(logits) * tangent


def _weights_tangent(
    router: RouterConfig, logits: jax.Array, tangent: jax.Array, ids: jax.Array, weights: jax.Array
) -> jax.Array:
    score, tangent = SCORES[router.score], _log_tangent(router, logits, tangent)
    if router.normalize:
        # Softmax's denominator cancels, so that case does not keep the logits.
        return weights * _relative(weights / router.scale, _pick(tangent, ids))
    if score.sums_to_one:
        tangent = _relative(score.shares(logits), tangent)
    return weights * _pick(tangent, ids)


def _shares_tangent(router: RouterConfig, logits: jax.Array, tangent: jax.Array) -> jax.Array:
    shares = SCORES[router.score].shares(logits)
    return shares * _relative(shares, _log_tangent(router, logits, tangent))


def _lse_tangent(router: RouterConfig, logits: jax.Array, tangent: jax.Array) -> jax.Array:
    """Half the tangent of the squared log-sum-exp, since twice a logit may overflow."""
    return jax.nn.logsumexp(logits, axis=-1) * (jax.nn.softmax(logits) * tangent).sum(-1)


def _jvp(
    operands: Operands, tangents: Operands, *, router: RouterConfig, kept: int, **params: Any
) -> tuple[Sequence[Any], Sequence[Any]]:
    ids, weights, *sums = route_p(operands, router=router, kept=kept, **params)
    ids, weights = params["call"].named((ids, weights), ROUTING_NAME)
    if tangents.logits is None:
        return [ids, weights, *sums], [None] * 5

    # Recomputing keeps intermediates of shape [T, E] out of the residuals.
    def recomputed(function: Any, *others: jax.Array) -> jax.Array:
        def on_real_tokens(mask: Any, logits: Any, tangent: Any, *others: Any) -> jax.Array:
            real = (reference.without_masked(array, mask) for array in (logits, tangent))
            return function(router, *real, *others)

        remat = jax.checkpoint(on_real_tokens, prevent_cse=False)
        return remat(operands.mask, operands.logits, tangents.logits, *others)

    summed = tuple(range(kept, operands.logits.ndim - 1))
    return [ids, weights, *sums], [
        None,
        recomputed(_weights_tangent, ids, weights),
        None,
        recomputed(_shares_tangent).sum(summed),
        2 * recomputed(_lse_tangent).sum(summed),
    ]


route_p = Primitive(
    "te_route",
    results=_results,
    select=_select,
    run=_run,
    partition=_partition,
    jvp=_jvp,
    batch=_batch,
)
