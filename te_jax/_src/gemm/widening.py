"""The product with 4-bit weights where no kernel reads them: a loop that widens a few groups."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from te_jax._src.formats.four_bit import Packed
from te_jax._src.gemm import groups

# An eighth of the weights in 16 bits takes half as much memory as all of them in 4.
_TURNS = 8


def widened_product(
    multiply: Callable[..., jax.Array],
    result: jax.ShapeDtypeStruct,
    lhs: jax.Array,
    rhs: Packed,
    sizes: jax.Array,
    offset: jax.Array | None,
    bias: jax.Array | None,
) -> jax.Array:
    """`multiply(lhs, rhs, sizes, offset, bias)`, for a function that takes only plain matrices."""
    count, rows = rhs.shape[0], lhs.shape[0]
    if count <= 1:
        return multiply(lhs, rhs.widen(lhs.dtype), sizes, offset, bias)
    step = -(-count // _TURNS)
    first = groups.first_group(offset, sizes, count)
    bounds = groups.local_boundaries(sizes, offset, count, rows)
    row = jnp.arange(rows, dtype=jnp.int32)[:, None]

    def add_groups(turn: jax.Array, out: jax.Array) -> jax.Array:
        start = jnp.minimum(turn * step, count - step)  # The last turn may repeat some.
        matrices, biases = jax.tree.map(
            lambda array: lax.dynamic_slice_in_dim(array, start, step), (rhs, bias)
        )
        part = multiply(lhs, matrices.widen(lhs.dtype), sizes, first + start, biases)
        return jnp.where((row >= bounds[start]) & (row < bounds[start + step]), part, out)

    turns = jnp.int32(-(-count // step))
    return lax.fori_loop(jnp.int32(0), turns, add_groups, jnp.zeros(result.shape, result.dtype))
