"""The geometry of arrays that have a scale for each block of 128 elements along an axis."""

import jax
import jax.numpy as jnp

BLOCK = 128
# The multiple to which the reduced axis is padded, so that each row is whole 16-byte vectors.
ALIGNMENT = 16


def num_blocks(size: int, gated: bool = False) -> int:
    """How many scales cover `size` elements. A gate half and an up half each start a block."""
    return 2 * num_blocks(size // 2) if gated else -(-size // BLOCK)


def pad_to(array: jax.Array, multiple: int, axis: int = -1) -> jax.Array:
    """Appends zeros along `axis`, up to a multiple of `multiple`."""
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple, 0)
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths) if widths[axis][1] else array


def pad_halves(array: jax.Array, axis: int) -> jax.Array:
    """Pads the two halves of `axis` to whole blocks, after which they need no special care."""
    if array.shape[axis] % (2 * BLOCK) == 0:
        return array
    return jnp.concatenate([pad_to(half, BLOCK, axis) for half in jnp.split(array, 2, axis)], axis)


def unpad_halves(array: jax.Array, size: int, axis: int) -> jax.Array:
    """The inverse of `pad_halves` for an axis that had `size` elements."""
    if array.shape[axis] == size:
        return array
    halves = jnp.split(array, 2, axis)
    return jnp.concatenate([jax.lax.slice_in_dim(h, 0, size // 2, axis=axis) for h in halves], axis)


def spread(scales: jax.Array, size: int, axis: int) -> jax.Array:
    """One scale for each block -> one for each of `size` elements."""
    axis %= scales.ndim
    before, after = scales.shape[:axis], scales.shape[axis + 1 :]
    blocks = (*before, scales.shape[axis], BLOCK, *after)
    each = jnp.broadcast_to(jnp.expand_dims(scales, axis + 1), blocks)
    each = each.reshape(*before, scales.shape[axis] * BLOCK, *after)
    return jax.lax.slice_in_dim(each, 0, size, axis=axis)
