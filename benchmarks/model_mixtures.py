"""The MoE blocks that model_step.py puts in te_jax's place, written as a careful user would."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

import te_jax as te
from benchmarks import gemm_peers
from benchmarks.gemm_cases import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from benchmarks.gemm_data import Operands
from examples.granite import Layer

GroupedDot = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


# Keeps only its input for the backward pass, as te_jax does.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _swiglu(projected: jax.Array) -> jax.Array:
    gate, up = jnp.split(projected, 2, axis=-1)
    return jax.nn.silu(gate) * up


def unrouted(x: jax.Array, layer: Layer, config: te.MoEConfig) -> tuple[jax.Array, None]:
    """Every token takes the first k experts: the same arithmetic, in two dense products."""
    top_k, experts = config.router.top_k, layer.moe.experts
    hidden = _swiglu(jnp.einsum("...h,ehf->...ef", x, experts.wi[:top_k]))
    return jnp.einsum("...ef,efh->...h", hidden, experts.wo[:top_k]) / top_k, None


@jax.custom_vjp
def _reorder(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`rows[order]`. Its gradient is a gather too, where JAX's own would be a scatter."""
    return rows.at[order].get(mode="promise_in_bounds")


_reorder.defvjp(
    lambda rows, order, inverse: (_reorder(rows, order, inverse), (inverse, order)),
    lambda orders, gradient: (_reorder(gradient, *orders), None, None),
)


def sorted_by_expert(
    dot: GroupedDot, x: jax.Array, layer: Layer, config: te.MoEConfig
) -> tuple[jax.Array, None]:
    """Routes and sorts in XLA, and leaves the experts' products to `dot`."""
    tokens, top_k = x.reshape(-1, config.hidden_size), config.router.top_k
    logits = jnp.matmul(tokens, layer.moe.router, preferred_element_type=jnp.float32)
    chosen, ids = jax.lax.top_k(logits, top_k)
    weights = jax.nn.softmax(chosen).astype(x.dtype)

    order = jnp.argsort(ids.ravel())
    inverse = jnp.argsort(order)
    sizes = jnp.sum(ids.reshape(-1, 1) == jnp.arange(config.num_experts), axis=0, dtype=jnp.int32)
    rows = _reorder(jnp.repeat(tokens, top_k, axis=0), order, inverse)
    rows = dot(_swiglu(dot(rows, layer.moe.experts.wi, sizes)), layer.moe.experts.wo, sizes)
    slots = _reorder(rows, inverse, order).reshape(*ids.shape, -1)
    return jnp.sum(slots * weights[..., None], axis=1).reshape(x.shape), None


def differentiable(product: gemm_peers.Product) -> GroupedDot:
    """A grouped product from a peer's three kernels."""

    @jax.custom_vjp
    def dot(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
        unused = jnp.zeros((len(x), w.shape[-1]), x.dtype)
        return product(FORWARD, Operands(x, w, unused, sizes))

    def backward(saved: tuple[jax.Array, ...], dy: jax.Array) -> tuple[jax.Array, jax.Array, None]:
        x, w, sizes = saved
        operands = Operands(x, w, dy, sizes)
        return product(INPUT_GRAD, operands), product(WEIGHT_GRAD, operands), None

    dot.defvjp(lambda *inputs: (dot(*inputs), inputs), backward)
    return dot


on_pallas = functools.partial(sorted_by_expert, differentiable(gemm_peers.PEERS["pallas"].product))
on_ragged_dot = functools.partial(sorted_by_expert, jax.lax.ragged_dot)
