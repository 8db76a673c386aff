"""The router's logits: exact in their operands, yet on 16-bit tensor cores where x is 16-bit."""

import jax
import jax.numpy as jnp
from jax import lax

from te_jax._src.base.activations import wide_dtype
from te_jax._src.primitives.primitive import vary_alike


def router_logits(x: jax.Array, router: jax.Array) -> jax.Array:
    """`x` [T, H] times `router` [H, E] in float32, with no bit of either rounded away."""
    return _product(*vary_alike(x, router))


@jax.custom_vjp
def _product(x: jax.Array, router: jax.Array) -> jax.Array:
    if x.dtype == router.dtype and x.dtype.itemsize == 2:
        return jnp.dot(x, router, preferred_element_type=jnp.float32)
    if x.dtype == jnp.bfloat16 and router.dtype != jnp.float64:
        pieces = _bfloat16_pieces(router.astype(jnp.float32))
        logits = jnp.dot(x, jnp.concatenate(pieces, axis=1), preferred_element_type=jnp.float32)
        high, middle, low = jnp.split(logits, len(pieces), axis=1)
        return high + (middle + low)
    dtype = jnp.promote_types(wide_dtype(x.dtype), wide_dtype(router.dtype))
    logits = jnp.dot(x.astype(dtype), router.astype(dtype), precision=lax.Precision.HIGHEST)
    return logits.astype(jnp.float32)


def _bfloat16_pieces(rest: jax.Array) -> list[jax.Array]:
    """Three arrays of 8 significant bits that add up to the 24 of `rest`."""
    pieces = []
    for _ in range(3):
        # XLA may remove a cast there and back, but not this.
        piece = lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
        pieces.append(piece.astype(jnp.bfloat16))
        rest -= piece
    return pieces


def _backward(saved: tuple[jax.Array, jax.Array], dlogits: jax.Array) -> tuple[jax.Array, ...]:
    """Gradients have x's precision, as the experts' do. JAX's own would be float32 products."""
    x, router = saved
    dlogits = dlogits.astype(x.dtype)
    drouter = jnp.dot(x.T, dlogits, preferred_element_type=wide_dtype(x.dtype))
    return jnp.dot(dlogits, router.astype(x.dtype).T), drouter.astype(router.dtype)


_product.defvjp(lambda x, router: (_product(x, router), (x, router)), _backward)
