"""The grouped GEMM in plain JAX.

Each group is cut into tiles of the mean group size. Whatever the sizes, there are then at most 2G
tiles of 2M rows in all, so time and memory do not grow with G x M.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_jax._src.gemm import groups


class _Tiles(NamedTuple):
    group: jax.Array  # [2G]
    rows: jax.Array  # [2G, tile size]; M, which is out of range, where a tile has no row.

    def take(self, matrix: jax.Array) -> jax.Array:
        return matrix.at[self.rows].get(mode="fill", fill_value=0)


def _tiles(sizes: jax.Array, offset: jax.Array | None, count: int, m: int) -> _Tiles:
    tile_size = -(-m // count)
    bounds = groups.local_boundaries(sizes, offset, count, m)
    tiles_of_group = -(-jnp.diff(bounds) // tile_size)
    tiles_so_far = jnp.cumsum(tiles_of_group, dtype=jnp.int32)

    tile = jnp.arange(2 * count, dtype=jnp.int32)
    group = jnp.minimum(jnp.searchsorted(tiles_so_far, tile, side="right"), count - 1)
    place = tile - (tiles_so_far - tiles_of_group)[group]
    first_row = jnp.where(tile < tiles_so_far[-1], bounds[group] + place * tile_size, m)
    rows = first_row[:, None] + jnp.arange(tile_size, dtype=jnp.int32)
    return _Tiles(group, jnp.where(rows < bounds[group + 1][:, None], rows, m))


def _einsum(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.einsum(equation, a.astype(wide), b.astype(wide), precision="highest")


def product(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
    bias: jax.Array | None,
    *,
    transpose_rhs: bool,
    out_dtype: DTypeLike,
) -> jax.Array:
    """lhs [M,K], rhs [G,K,N] or [G,N,K], bias [G,N] -> [M,N]."""
    out = jnp.zeros((lhs.shape[0], rhs.shape[1 if transpose_rhs else 2]), out_dtype)
    if out.size == 0 or rhs.shape[0] == 0:
        return out
    tiles = _tiles(sizes, offset, rhs.shape[0], lhs.shape[0])
    equation = "trk,tnk->trn" if transpose_rhs else "trk,tkn->trn"
    products = _einsum(equation, tiles.take(lhs), rhs[tiles.group])
    if bias is not None:
        products += bias[tiles.group, None].astype(products.dtype)
    return out.at[tiles.rows].set(products.astype(out_dtype), mode="drop")


def weight_grad(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
    initial: jax.Array | None,
    *,
    num_groups: int,
    out_dtype: DTypeLike,
) -> jax.Array:
    """lhs [M,K], rhs [M,N] -> [G,K,N], added to `initial`."""
    wide = jnp.promote_types(lhs.dtype, jnp.float32)
    shape = (num_groups, lhs.shape[1], rhs.shape[1])
    out = jnp.zeros(shape, wide) if initial is None else initial.astype(wide)
    if out.size == 0 or lhs.shape[0] == 0:
        return out.astype(out_dtype)

    def add(out: jax.Array, tile: _Tiles) -> tuple[jax.Array, None]:
        return out.at[tile.group].add(_einsum("rk,rn->kn", tile.take(lhs), tile.take(rhs))), None

    # A loop fixes the order of the sums. One scatter would use floating-point atomics on a GPU.
    out, _ = jax.lax.scan(add, out, _tiles(sizes, offset, num_groups, lhs.shape[0]))
    return out.astype(out_dtype)
