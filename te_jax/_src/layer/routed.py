"""The routed experts on one device's tokens: all there, or spread over ranks."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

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
from te_jax._src.layer.advice import remarking
from te_jax._src.layer.sharding import Inputs, LayerSpec
from te_jax._src.layer.shares import on_first
from te_jax._src.permute.primitives import sort_slots


def routed_experts(
    spec: LayerSpec, inputs: Inputs, x: jax.Array, expert_ids: jax.Array, weights: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, Any]]:
    """y [T, H] for x [T, H] and its slots [T, k]; all devices' dropped slots, and the totals."""
    shared = inputs.to_read(), inputs.lora, inputs.activation, inputs.totals
    per_token, shared = vary_alike((x, expert_ids, weights), shared)
    parallel, placement = spec.parallel, spec.placement
    if parallel and parallel.exchanges and parallel.overflow == "drop":
        if spec.experts.call.options.batch_invariant:
            raise ValueError(
                'batch_invariant refuses overflow="drop", since the other tokens decide which '
                'slots are dropped. Use overflow="rounds".'
            )
        # What is dropped depends on the other tokens, so the examples of a vmap stay apart.
        y, _, dropped = _over_ranks(spec, per_token, shared)
        axes = placement.even + placement.uneven + placement.summed
        return y, (jax.lax.psum(on_first(placement.tensor, dropped), axes), None)
    run: Callable[..., Any] = _dropless if parallel and parallel.exchanges else _in_place
    if is_cacheable(spec.experts.activation):
        run = functools.partial(tokenwise, run)
    y, totals = run(spec, per_token, shared)
    return y, (jnp.int32(0), totals)


def _in_place(spec: LayerSpec, per_token: Any, shared: Any) -> tuple[jax.Array, Any]:
    """The terms of y from this device's experts, which may be all of them, and the totals."""
    (x, expert_ids, weights), (params, lora, _, totals) = per_token, shared
    if replicas := spec.placement.replicas:
        expert_ids -= jax.lax.axis_index(replicas) * _own_experts(spec)
    operands = (x, expert_ids, weights.astype(wide_dtype(x.dtype))), shared
    top_k = expert_ids.shape[1]
    if (
        lora is None
        and totals is None
        and few_tokens.suits(spec.experts, x, top_k, params, spec.num_experts)
    ):
        return _FEW_TOKENS(spec, remarking(spec, expert_ids.size), operands)
    return _sorted(spec, operands)


def _own_experts(spec: LayerSpec) -> int:
    return spec.num_experts // math.prod(map(jax.lax.axis_size, spec.placement.replicas))


def _sorted(spec: LayerSpec, operands: Any) -> tuple[jax.Array, Any]:
    (x, expert_ids, weights), (params, lora, activation, totals) = operands
    plan = sort_slots(expert_ids, _own_experts(spec), call=remarking(spec, expert_ids.size))
    batch = Batch(x, weights, plan, None)
    (y,), totals = run_experts(spec.experts.holding(activation), [batch], params, lora, totals)
    return y, totals


def _streamed(spec: LayerSpec, operands: Any) -> tuple[jax.Array, None]:
    (x, *slots), (params, *_) = operands
    params = few_tokens.as_read(params, spec.experts)
    sizes = {"top_k": slots[0].shape[1], "all_experts": spec.num_experts}
    return streaming.few_tokens(
        "te_few_tokens_experts", spec.experts, x, params, slots, [], **sizes
    )[0], None


_FEW_TOKENS = Shortcut(
    name="few_tokens_experts", steps=_sorted, kernel=_streamed, select=few_tokens.select
)


def _dropless(spec: LayerSpec, per_token: Any, shared: Any) -> tuple[jax.Array, Any]:
    return _over_ranks(spec, per_token, shared)[:2]


def _over_ranks(spec: LayerSpec, per_token: Any, shared: Any) -> tuple[jax.Array, Any, Any]:
    """y, the totals, and the slots that this rank dropped."""
    (x, expert_ids, weights), (params, lora, activation, totals) = per_token, shared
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
        remarked = remarking(spec, layout.ranks * ids.size)
        plan = sort_slots(got.expert_ids, layout.experts_per_rank, call=remarked)
        deliveries.append(got)
        batches.append(BatchInRounds(got.x, got.weights, plan, got.rounded, layout))
    results, totals = run_experts(spec.experts.holding(activation), batches, params, lora, totals)
    ys = [
        exchange.collect(got.itinerary, sums, layout=got.layout, call=call)[0]
        for got, sums in zip(deliveries, results, strict=True)
    ]
    return jnp.concatenate(ys), totals, sum(got.dropped for got in deliveries)


def _capacity(factor: float | None, slots: int) -> int | None:
    # In binary, 1.1 * 50 would round up to 56.
    return None if factor is None else math.ceil(Fraction(str(factor)) * slots)
