"""Data parallelism for the operations that sort their tokens.

Nobody sees the sort inside `experts` or `moe`, so each device can sort its own tokens. Left to the
compiler, every device would gather all tokens and repeat the same work.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from te_jax._src.base.meshes import axes_of, mesh_of

Axes = tuple[Hashable, ...]
# (x, per_token, shared, token axes) -> (y like x, what is the same on all devices)
Layer = Callable[[jax.Array, Any, Any, Axes], tuple[jax.Array, Any]]


def over_token_shards(
    layer: Layer, x: jax.Array, per_token: Any, shared: Any, outer_axes: Axes = ()
) -> tuple[jax.Array, Any]:
    """Runs `layer` on each device's tokens of `x` [..., H], with all of the pytree `shared`.

    The arrays in `per_token` begin with `x`'s leading axes.
    """
    mesh = mesh_of(map(jax.typeof, jax.tree.leaves((x, per_token, shared))))
    if mesh.explicit_axes:
        axes = mesh.explicit_axes
        entries = [axes_of(entry) for entry in jax.typeof(x).sharding.spec[:-1]]
    elif any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        axes, entries = mesh.auto_axes, _spread(x.shape[:-1], mesh)
    else:
        return layer(x, per_token, shared, outer_axes)
    tokens, whole = PartitionSpec(*(entry or None for entry in entries)), PartitionSpec()

    def on_shard(*arguments: Any) -> tuple[jax.Array, Any]:
        return over_token_shards(layer, *arguments, outer_axes=sum(entries, outer_axes))

    def sharded(x: jax.Array, per_token: Any, shared: Any) -> tuple[jax.Array, Any]:
        with jax.sharding.use_abstract_mesh(mesh):
            arguments = x, per_token, shared
            if mesh.explicit_axes:
                arguments = *jax.reshard((x, per_token), tokens), jax.reshard(shared, whole)
            y, same = jax.shard_map(
                on_shard,
                in_specs=(tokens, tokens, whole),
                out_specs=(tokens, whole),
                axis_names=frozenset(axes),
            )(*arguments)
            return jax.reshard(y, jax.typeof(x).sharding.spec) if mesh.explicit_axes else y, same

    # Without jit, shard_map would need the devices, which an array's type does not have.
    return jax.jit(sharded)(x, per_token, shared)


def _spread(shape: tuple[int, ...], mesh: Any) -> list[Axes]:
    """Shardings on Auto axes cannot be seen, so each axis splits the first dimension it can."""
    entries: list[Axes] = [()] * len(shape)
    sizes = list(shape)
    for axis in mesh.auto_axes:
        for dim, size in enumerate(sizes):
            if size and size % mesh.shape[axis] == 0:
                entries[dim] += (axis,)
                sizes[dim] //= mesh.shape[axis]
                break
    return entries
