"""The layer's dense products: the router's logits, and the shared expert's."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from te_jax._src.core.call import Call
from te_jax._src.core.derivatives import with_gradient
from te_jax._src.core.dtypes import wide_dtype, widen
from te_jax._src.core.meshes import vary_alike
from te_jax._src.core.tokenwise import tokenwise
from te_jax._src.gemm import primitives as gemm


@dataclasses.dataclass(frozen=True)
class _Spec:
    call: Call
    is_exact: bool


def exact_product(x: jax.Array, matrix: jax.Array, call: Call) -> jax.Array:
    """`x` [T, H] times `matrix` [H, N] in float32 or wider, with no bit of either rounded away."""
    return tokenwise(_product, _Spec(call, is_exact=True), *vary_alike(x, matrix))


def rounded_product(x: jax.Array, matrix: jax.Array, call: Call) -> jax.Array:
    """`x` [T, H] times `matrix` [H, N] in x's dtype. The matrix's gradient keeps its own dtype."""
    return tokenwise(_product, _Spec(call, is_exact=False), *vary_alike(x, matrix))


def logits_of(
    x: jax.Array, matrix: jax.Array, bias: jax.Array | None, leading: tuple[int, ...], call: Call
) -> jax.Array:
    """float32 [*leading, E], for `x` [T, H]."""
    logits = add_bias(exact_product(x, matrix, call), bias)
    return logits.astype(jnp.float32).reshape(*leading, matrix.shape[1])


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Adds in at least float32, in which the bias's gradient is then summed over the tokens."""
    return (
        y if bias is None else (widen(y) + bias.astype(wide_dtype(y.dtype))[None]).astype(y.dtype)
    )


def _multiply(spec: _Spec, x: jax.Array, matrix: jax.Array) -> jax.Array:
    if spec.call.options.batch_invariant:
        return _multiply_in_order(spec, x, matrix)
    if not spec.is_exact:
        return jnp.dot(x, matrix.astype(x.dtype))
    if x.dtype == matrix.dtype and x.dtype.itemsize == 2:
        return jnp.dot(x, matrix, preferred_element_type=jnp.float32)
    if x.dtype == jnp.bfloat16 and matrix.dtype != jnp.float64:
        pieces = _bfloat16_pieces(matrix.astype(jnp.float32))
        parts = jnp.dot(x, jnp.concatenate(pieces, axis=1), preferred_element_type=jnp.float32)
        high, middle, low = jnp.split(parts, len(pieces), axis=1)
        return high + (middle + low)
    dtype = jnp.float64 if jnp.float64 in (x.dtype, matrix.dtype) else jnp.float32
    return jnp.dot(x.astype(dtype), matrix.astype(dtype), precision=lax.Precision.HIGHEST)


def _multiply_in_order(spec: _Spec, x: jax.Array, matrix: jax.Array) -> jax.Array:
    """On the grouped GEMM, since XLA chooses its kernel, and so its order of sums, by the shape."""

    def dot(x: jax.Array, matrix: jax.Array, dtype: Any) -> jax.Array:
        sizes = jnp.full(1, x.shape[0], jnp.int32)
        return gemm.product(x, matrix[None], sizes, call=spec.call, out_dtype=dtype)

    def pieces(array: jax.Array) -> list[jax.Array]:
        is_whole = array.dtype == jnp.bfloat16
        return [array] if is_whole else _bfloat16_pieces(array.astype(jnp.float32))

    if not spec.is_exact:
        return dot(x, matrix.astype(x.dtype), x.dtype)
    if jnp.float64 in (x.dtype, matrix.dtype):
        return dot(x.astype(jnp.float64), matrix.astype(jnp.float64), jnp.float64)
    if x.dtype == matrix.dtype and x.dtype.itemsize == 2:
        return dot(x, matrix, jnp.float32)
    columns = pieces(matrix)
    products = [dot(part, jnp.concatenate(columns, axis=1), jnp.float32) for part in pieces(x)]
    terms = [term for product in products for term in jnp.split(product, len(columns), axis=1)]
    return functools.reduce(jnp.add, reversed(terms))


def _bfloat16_pieces(rest: jax.Array) -> list[jax.Array]:
    """Three arrays of 8 significant bits that add up to the 24 of `rest`."""
    pieces = []
    for _ in range(3):
        # XLA may remove a cast there and back, but not this.
        piece = lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
        pieces.append(piece.astype(jnp.bfloat16))
        rest -= piece
    return pieces


def _forward(spec: _Spec, x: jax.Array, matrix: jax.Array) -> tuple[jax.Array, Any]:
    return _multiply(spec, x, matrix), (x, matrix)


def _backward(spec: _Spec, saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gradients have x's precision, as the experts' do. JAX's own would be float32 products."""
    x, matrix = saved
    # float16 lacks the range for a float32 cotangent, such as a scaled balance loss's.
    dtype = dy.dtype if x.dtype == jnp.float16 else x.dtype
    dy = dy.astype(dtype)
    dx = jnp.dot(dy, matrix.astype(dtype).T)
    dmatrix = jnp.dot(x.astype(dtype).T, dy, preferred_element_type=wide_dtype(dtype))
    return dx.astype(x.dtype), dmatrix.astype(matrix.dtype)


_product = with_gradient(_multiply, _forward, _backward)
