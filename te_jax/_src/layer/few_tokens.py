"""The router and the routed experts of a few tokens, in one call."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_jax._src.core.checks import MAX_ROWS
from te_jax._src.core.native import or_empty
from te_jax._src.core.shortcut import Shortcut
from te_jax._src.experts import few_tokens, streaming
from te_jax._src.layer.advice import remarking
from te_jax._src.layer.routed import routed_experts
from te_jax._src.layer.sharding import Inputs
from te_jax._src.router import ffi
from te_jax._src.router.api import choose, kept_axes
from te_jax._src.router.dense import logits_of
from te_jax._src.router.primitives import Operands
from te_jax._src.router.reference import Sums

# As in cc/base/serving/problems.h.
_MOST_EXPERTS = 512
_EXPERTS_MULTIPLE = 4
# For more, XLA's product of the logits is faster.
_MOST_TOKENS = 96


class Served(NamedTuple):
    y: jax.Array  # [T, H]
    logits: jax.Array  # [..., E]
    chosen: tuple[jax.Array, jax.Array, Sums]  # As `choose` returns them


class _Operands(NamedTuple):
    x: jax.Array  # [T, H]
    seen: jax.Array  # [T, H]: what the router reads
    inputs: Inputs


def whole_layer(spec: Any, inputs: Inputs, x: jax.Array, seen: jax.Array) -> Served | None:
    """None unless the call suits it. The experts alone may then still take the path."""
    (_, given_ids, _), params, placement = inputs.per_token, inputs.others, spec.placement
    if (
        (spec.parallel and spec.parallel.exchanges)
        or placement.uneven + placement.sequence + placement.summed
        or any(
            given is not None
            for given in (given_ids, params.expert_scale, inputs.lora, inputs.totals)
        )
        or spec.num_experts > _MOST_EXPERTS
        or spec.num_experts % _EXPERTS_MULTIPLE
        or seen.dtype not in (jnp.bfloat16, jnp.float16)
        or params.router.dtype == jnp.float64
        or params.router.size > MAX_ROWS
        or not few_tokens.suits(
            spec.experts, x, spec.router.top_k, inputs.to_read(), spec.num_experts
        )
        or len(x) > _MOST_TOKENS
    ):
        return None
    call = remarking(spec, len(x) * spec.router.top_k)
    return _LAYER(spec, call, _Operands(x, seen, inputs._replace(shared=None)))


def _steps(spec: Any, operands: _Operands) -> Served:
    (x, seen, inputs), call = operands, spec.experts.call
    params, leading = inputs.others, inputs.x.shape[:-1]
    with jax.named_scope("router"):
        logits = logits_of(seen, params.router, params.router_bias, leading, call)
        given = Operands(logits, params.selection_bias, inputs.per_token[0], None)
        chosen = choose(given, spec.router, call, spec.balance_per_sequence)
    with jax.named_scope("experts"):
        ids, weights = (array.reshape(len(x), -1) for array in chosen[:2])
        return Served(routed_experts(spec, inputs, x, ids, weights)[0], logits, chosen)


def _kernel(spec: Any, operands: _Operands) -> Served:
    (x, seen, inputs), router = operands, spec.router
    params, mask, leading = inputs.others, inputs.per_token[0], inputs.x.shape[:-1]
    logits_type = jax.ShapeDtypeStruct((len(x), spec.num_experts), jnp.float32)
    y, *per_token, _ = streaming.few_tokens(
        "te_few_tokens_layer",
        spec.experts,
        x,
        few_tokens.as_read(inputs.to_read(), spec.experts),
        [
            seen,
            params.router,
            or_empty(params.router_bias, jnp.float32),
            or_empty(params.selection_bias, jnp.float32),
            or_empty(mask, bool).ravel(),
        ],
        [logits_type, *ffi.result_types(len(x), spec.num_experts, router, shares=len(x))],
        top_k=router.top_k,
        all_experts=spec.num_experts,
        **ffi.attributes(router),
    )
    logits, ids, weights, *terms = (array.reshape(leading + array.shape[1:]) for array in per_token)
    summed = tuple(range(kept_axes(logits, spec.balance_per_sequence), len(leading)))
    return Served(y, logits, (ids, weights, Sums(*(t.sum(summed, t.dtype) for t in terms))))


_LAYER = Shortcut(name="few_tokens_layer", steps=_steps, kernel=_kernel, select=few_tokens.select)
