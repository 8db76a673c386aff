"""Runs a rank's experts in buffers of a fixed capacity, in as many rounds as its rows need.

A round is a window of the rows sorted by expert. The first lies outside the loop, where it can
overlap communication, and is the only one that saves its pre-activations. Later rounds add to the
results in place, and compute their pre-activations again for the backward pass. Ranks need
different numbers of rounds, so a round holds no collective.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from te_jax._src.backends.ep_layout import Layout
from te_jax._src.base.plan import Plan
from te_jax._src.base.quantized import QuantizedRows
from te_jax._src.ops.ep_delivery import Delivery, dequantize_like
from te_jax._src.ops.expert_passes import (
    ExpertParams,
    ExpertsSpec,
    experts_backward,
    experts_forward,
    prepare_params,
)
from te_jax._src.primitives.ep_rounds import count_rounds, is_unrolled
from te_jax._src.primitives.permute import sort_slots
from te_jax._src.primitives.primitive import vary_alike

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Chunk:
    x: Any
    quantized: QuantizedRows | None
    weights: jax.Array
    order: Any  # A Plan
    layout: Layout = dataclasses.field(metadata={"static": True})

    def inputs(
        self, params: ExpertParams, number: Any
    ) -> tuple[Any, jax.Array, ExpertParams, Plan]:
        """The leading arguments of both passes, for a round."""
        capacity = self.layout.capacity
        return self.x, self.weights, params, self.order.window(number * capacity, capacity)

    def forward(
        self, params: ExpertParams, spec: ExpertsSpec, number: Any, into: Any = None, *, keep: bool
    ) -> tuple[jax.Array, Any]:
        inputs = self.inputs(params, number)
        return experts_forward(
            *inputs, spec, into, keep_preactivation=keep, quantized=self.quantized
        )


def experts_in_rounds(
    deliveries: Sequence[Delivery], params: ExpertParams, spec: ExpertsSpec
) -> list[jax.Array]:
    """For each delivery, [N, H]: every row's weighted sum over this rank's experts."""
    chunks = [
        _Chunk(
            delivery.x,
            delivery.quantized,
            delivery.weights,
            sort_slots(delivery.expert_ids, delivery.layout.experts_per_rank, call=spec.call),
            delivery.layout,
        )
        for delivery in deliveries
    ]
    leaves, structure = jax.tree.flatten((chunks, params))
    chunks, params = jax.tree.unflatten(structure, vary_alike(*leaves))
    # JAX differentiates a caller's own activation, which may close over parameters of its own.
    run = _inference if callable(spec.activation) else _with_fused_gradient
    return run(spec, chunks, prepare_params(params, chunks[0].x.dtype, spec))


def _chunk_forward(
    spec: ExpertsSpec, chunk: _Chunk, params: ExpertParams, keep: bool
) -> tuple[jax.Array, Any]:
    def add_round(number: jax.Array, y: jax.Array) -> jax.Array:
        return chunk.forward(params, spec, number, y, keep=False)[0]

    y, preactivation = chunk.forward(params, spec, 0, keep=keep)
    return _later_rounds(add_round, y, chunk, spec), preactivation


def _chunk_backward(
    spec: ExpertsSpec,
    chunk: _Chunk,
    params: ExpertParams,
    preactivation: jax.Array,
    dy: jax.Array,
    dparams: ExpertParams | None,
) -> tuple[jax.Array, jax.Array, ExpertParams]:
    def add_round(number: jax.Array, gradients: Any) -> Any:
        _, preactivation = chunk.forward(params, spec.backward(), number, keep=True)
        return experts_backward(*chunk.inputs(params, number), spec, preactivation, dy, gradients)

    first = chunk.inputs(params, 0)
    gradients = experts_backward(*first, spec, preactivation, dy, (None, None, dparams))
    return _later_rounds(add_round, gradients, chunk, spec.backward())


def _later_rounds(
    add_round: Callable[[jax.Array, T], T], total: T, chunk: _Chunk, spec: ExpertsSpec
) -> T:
    layout = chunk.layout
    if layout.max_rounds == 1:
        return total
    rounds = count_rounds(chunk.order.group_sizes, layout, spec.call)

    def add_if_needed(number: jax.Array, total: T) -> T:
        number, _ = vary_alike(number, rounds)  # vmap of a cond needs all operands to vary alike.
        return jax.lax.cond(number < rounds, add_round, lambda _, total: total, number, total)

    step = add_if_needed
    if callable(spec.activation):
        # JAX differentiates this, so the loop's length is fixed. It sums the gradient of what the
        # activation closes over across devices inside a round, so all must take the same rounds.
        axes = sorted(jax.typeof(rounds).manual_axis_type.varying, key=str)
        rounds, step = jax.lax.pmax(rounds, tuple(axes)), jax.checkpoint(add_if_needed)
    elif not is_unrolled(layout):
        return jax.lax.fori_loop(jnp.int32(1), rounds, add_round, total)
    return jax.lax.fori_loop(1, layout.max_rounds, step, total, unroll=is_unrolled(layout))


def _inference(spec: ExpertsSpec, chunks: list[_Chunk], params: ExpertParams) -> list[jax.Array]:
    return [_chunk_forward(spec, chunk, params, keep=False)[0] for chunk in chunks]


def _forward(spec: ExpertsSpec, chunks: list[_Chunk], params: ExpertParams) -> tuple[Any, Any]:
    ys, kept = zip(
        *(_chunk_forward(spec, chunk, params, keep=True) for chunk in chunks), strict=True
    )
    # Tokens that came as FP8 are saved as that alone.
    chunks = [dataclasses.replace(c, x=None) if c.quantized else c for c in chunks]
    return list(ys), (chunks, params, kept)


def _backward(spec: ExpertsSpec, saved: Any, dys: list[jax.Array]) -> tuple[Any, Any]:
    chunks, params, kept = saved
    dchunks, dparams = [], None
    for chunk, preactivation, dy in zip(chunks, kept, dys, strict=True):
        if chunk.quantized:
            chunk = dataclasses.replace(chunk, x=dequantize_like(chunk.quantized, dy))
        dx, dweights, dparams = _chunk_backward(spec, chunk, params, preactivation, dy, dparams)
        dchunks.append(_Chunk(dx, None, dweights, None, chunk.layout))
    return dchunks, dparams


_with_fused_gradient = jax.custom_vjp(_inference, nondiff_argnums=(0,))
_with_fused_gradient.defvjp(_forward, _backward)
