"""The routing primitive and its derivative."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from te_jax._src.backends import routing, routing_reference
from te_jax._src.backends.routing import or_absent
from te_jax._src.base.call import Call
from te_jax._src.base.plan import ROUTING_NAME
from te_jax._src.base.router import RouterConfig, RouterSums
from te_jax._src.primitives.partitioning import Split, Types
from te_jax._src.primitives.primitive import Primitive


def choose_experts(
    logits: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    router: RouterConfig,
    call: Call,
) -> tuple[jax.Array, jax.Array, RouterSums]:
    """Expert ids [T, k], weights [T, k] and sums, from float32 logits [T, E] and bias [E]."""
    ids, weights, *sums = route_p(
        logits, or_absent(bias, jnp.float32), or_absent(mask, bool), router=router, call=call
    )
    return ids, weights, RouterSums(*sums)


def _results(logits: Any, *_: Any, router: RouterConfig, call: Call) -> Types:
    tokens, num_experts = logits.shape
    return [
        jax.ShapeDtypeStruct((tokens, router.top_k), jnp.int32),
        jax.ShapeDtypeStruct((tokens, router.top_k), jnp.float32),
        jax.ShapeDtypeStruct((num_experts,), jnp.int32),
        jax.ShapeDtypeStruct((num_experts,), jnp.float32),
        jax.ShapeDtypeStruct((), jnp.float32),
    ]


def _split(logits: Any, bias: Any, mask: Any, **_: Any) -> Split:
    operands = f"t_,{'_' * bias.ndim},{'t' * mask.ndim}"
    return Split(f"{operands}->t_,t_,_,_,", letters="t")


route_p = Primitive(
    "te_route", results=_results, select=routing.select, run=routing.route, split=_split
)


def _pick(values: jax.Array, ids: jax.Array) -> jax.Array:
    """`values[t, ids[t, j]]`, in a form whose transpose is one fusion and not a scatter."""
    experts = jnp.arange(values.shape[1], dtype=ids.dtype)
    return jnp.where(ids[..., None] == experts, values[:, None], 0).sum(-1)


def _weights_tangent(
    router: RouterConfig, logits: jax.Array, ids: jax.Array, weights: jax.Array, tangent: jax.Array
) -> jax.Array:
    real = ids[:, :1] >= 0
    tangent = jnp.where(real, tangent, 0)
    log_tangent = _pick(tangent, ids)
    if router.score == "sigmoid":
        log_tangent *= jax.nn.sigmoid(-_pick(logits, ids))
    if router.normalize:
        # Softmax's denominator cancels, so that case does not keep the logits.
        log_tangent -= (weights / router.scale * log_tangent).sum(-1, keepdims=True)
    elif router.score == "softmax":
        log_tangent -= (jax.nn.softmax(jnp.where(real, logits, 0)) * tangent).sum(-1, keepdims=True)
    return weights * log_tangent


def _sum_tangent(function: Any, logits: jax.Array, ids: jax.Array, tangent: jax.Array) -> jax.Array:
    return jax.jvp(lambda logits: function(logits, ids[:, :1] >= 0), [logits], [tangent])[1]


def _jvp(primals: Any, tangents: Any, *, router: RouterConfig, **params: Any) -> Any:
    logits, tangent = primals[0], ad.instantiate_zeros(tangents[0])
    ids, weights, counts, *sums = route_p(*primals, router=router, **params)
    ids, weights = checkpoint_name((ids, weights), ROUTING_NAME)

    # Recomputing keeps intermediates of shape [T, E] and [T, k, E] out of the residuals.
    def recomputed(function: Any, static: Any, *arrays: jax.Array) -> jax.Array:
        return jax.checkpoint(functools.partial(function, static), prevent_cse=False)(*arrays)

    probability_sums = functools.partial(routing_reference.probability_sums, router=router)
    return [ids, weights, counts, *sums], [
        ad.Zero(jax.typeof(ids).to_tangent_aval()),
        recomputed(_weights_tangent, router, logits, ids, weights, tangent),
        ad.Zero(jax.typeof(counts).to_tangent_aval()),
        recomputed(_sum_tangent, probability_sums, logits, ids, tangent),
        recomputed(_sum_tangent, routing_reference.squared_lse_sum, logits, ids, tangent),
    ]


ad.primitive_jvps[route_p] = _jvp
