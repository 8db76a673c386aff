"""Group boundaries in plain JAX, with the same treatment of bad sizes as cc/base/groups.h."""

import jax
import jax.numpy as jnp

_HALF_BITS = 15


def boundaries(sizes: jax.Array, rows: int) -> jax.Array:
    """[S] sizes -> [S+1] first rows, then the end. Negative sizes are 0; sums stop at `rows`."""
    sizes = jnp.pad(jnp.clip(sizes, 0, rows), (1, 0))
    # 2^14 sizes of up to 2^30 overflow int32, but the sums of their halves do not.
    high = jnp.cumsum(sizes >> _HALF_BITS, dtype=jnp.int32)
    low = jnp.cumsum(sizes & (2**_HALF_BITS - 1), dtype=jnp.int32)
    return jnp.minimum((jnp.minimum(high, 2**_HALF_BITS) << _HALF_BITS) + low, rows)


def first_group(offset: jax.Array | None, sizes: jax.Array, count: int) -> jax.Array:
    """The [1] index in `sizes` of the first of `count` groups, where sums cannot overflow."""
    if offset is None:
        return jnp.zeros(1, jnp.int32)
    return jnp.clip(offset, -count, sizes.shape[0])


def local_boundaries(
    sizes: jax.Array, offset: jax.Array | None, count: int, rows: int
) -> jax.Array:
    """The [count+1] boundaries of the groups from `offset` on. Missing groups are empty."""
    index = first_group(offset, sizes, count) + jnp.arange(count + 1, dtype=jnp.int32)
    return boundaries(sizes, rows)[jnp.clip(index, 0, sizes.shape[0])]
