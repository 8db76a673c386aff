"""The routed experts on one device's tokens: all there, or spread over ranks."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from te_jax._src.core.call import Call
from te_jax._src.core.dtypes import wide_dtype
from te_jax._src.core.meshes import vary_alike
from te_jax._src.core.shortcut import Shortcut
from te_jax._src.core.tokenwise import tokenwise
from te_jax._src.ep import primitives as exchange
from te_jax._src.ep.delivery import deliver, make_layout
from te_jax._src.ep.rounds import BatchInRounds
from te_jax._src.experts import few_tokens, streaming
from te_jax._src.experts.activations import is_cacheable
from te_jax._src.experts.gradient import run_experts
from te_jax._src.experts.passes import Batch
from te_jax._src.layer.sharding import Inputs, LayerSpec
from te_jax._src.layer.shares import on_first
from te_jax._src.permute.primitives import sort_slots


def routed_experts(
    spec: LayerSpec, inputs: Inputs, x: jax.Array, expert_ids: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """y [T, H] for x [T, H] and its slots [T, k], and the slots dropped on all devices together."""
    shared = inputs.experts, inputs.lora, inputs.activation
    per_token, shared = vary_alike((x, expert_ids, weights), shared)
    parallel, placement = spec.parallel, spec.placement
    if parallel and parallel.exchanges and parallel.overflow == "drop":
        if spec.experts.call.options.batch_invariant:
            raise ValueError(
                'batch_invariant refuses overflow="drop", since the other tokens decide which '
                'slots are dropped. Use overflow="rounds".'
            )
        # What is dropped depends on the other tokens, so the examples of a vmap stay apart.
        y, dropped = _over_ranks(spec, per_token, shared)
        axes = placement.even + placement.uneven + placement.summed
        return y, jax.lax.psum(on_first(placement.tensor, dropped), axes)
    run: Callable[..., jax.Array] = _dropless if parallel and parallel.exchanges else _in_place
    if is_cacheable(spec.experts.activation):
        return tokenwise(run, spec, per_token, shared), jnp.int32(0)
    return run(spec, per_token, shared), jnp.int32(0)


def _in_place(spec: LayerSpec, per_token: Any, shared: Any) -> jax.Array:
    """The terms of y from this device's experts, which may be all of them."""
    (x, expert_ids, weights), (params, lora, _) = per_token, shared
    if replicas := spec.placement.replicas:
        expert_ids -= jax.lax.axis_index(replicas) * _own_experts(spec)
    operands = (x, expert_ids, weights.astype(wide_dtype(x.dtype))), shared
    top_k = expert_ids.shape[1]
    if lora is None and few_tokens.suits(spec.experts, x, top_k, params, spec.num_experts):
        return _FEW_TOKENS(spec, remarking(spec, lora), operands)
    return _sorted(spec, operands)


def _own_experts(spec: LayerSpec) -> int:
    return spec.num_experts // math.prod(map(jax.lax.axis_size, spec.placement.replicas))


def _sorted(spec: LayerSpec, operands: Any) -> jax.Array:
    (x, expert_ids, weights), (params, lora, activation) = operands
    plan = sort_slots(expert_ids, _own_experts(spec), call=remarking(spec, lora))
    batch = Batch(x, weights, plan, None)
    return run_experts(spec.experts.holding(activation), [batch], params, lora)[0]


def _streamed(spec: LayerSpec, operands: Any) -> jax.Array:
    (x, *slots), (params, *_) = operands
    params = few_tokens.as_read(params, spec.experts)
    sizes = {"top_k": slots[0].shape[1], "all_experts": spec.num_experts}
    return streaming.few_tokens(
        "te_few_tokens_experts", spec.experts, x, params, slots, [], **sizes
    )[0]


_FEW_TOKENS = Shortcut(
    name="few_tokens_experts", steps=_sorted, kernel=_streamed, select=few_tokens.select
)


def _dropless(spec: LayerSpec, per_token: Any, shared: Any) -> jax.Array:
    return _over_ranks(spec, per_token, shared)[0]


def _over_ranks(spec: LayerSpec, per_token: Any, shared: Any) -> tuple[jax.Array, Any]:
    """y, and the slots that this rank dropped."""
    (x, expert_ids, weights), (params, lora, activation) = per_token, shared
    parallel, call = spec.parallel, spec.experts.call
    assert parallel
    chunks = max(1, min(parallel.chunks, len(x)))
    pieces = (
        jnp.array_split(a, chunks) for a in (x, expert_ids, weights.astype(wide_dtype(x.dtype)))
    )
    deliveries, batches = [], []
    for tokens, ids, their_weights in zip(*pieces, strict=True):
        # The other tokens would decide which of a token's slots share a round.
        factor = None if call.options.batch_invariant else parallel.capacity_factor
        capacity = _capacity(factor, slots=ids.size)
        layout = make_layout(
            ids, spec.num_experts, parallel.axis, capacity, parallel.overflow == "drop"
        )
        got = deliver(tokens, ids, their_weights, layout, call, spec.experts.recipe.wire)
        plan = sort_slots(got.expert_ids, layout.experts_per_rank, call=remarking(spec, lora))
        deliveries.append(got)
        batches.append(BatchInRounds(got.x, got.weights, plan, got.rounded, layout))
    results = run_experts(spec.experts.holding(activation), batches, params, lora)
    ys = [
        exchange.collect(got.itinerary, sums, layout=got.layout, call=call)[0]
        for got, sums in zip(deliveries, results, strict=True)
    ]
    return jnp.concatenate(ys), sum(got.dropped for got in deliveries)


def remarking(spec: LayerSpec, lora: Any) -> Call:
    """The call, with what `explain` says of the whole layer."""
    unfused = "with lora the experts are not fused: to serve them, call merge_lora first"
    return spec.experts.call.remarking(spec.placement.remarks + (unfused,) * (lora is not None))


def _capacity(factor: float | None, slots: int) -> int | None:
    # In binary, 1.1 * 50 would round up to 56.
    return None if factor is None else math.ceil(Fraction(str(factor)) * slots)
