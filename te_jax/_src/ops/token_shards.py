"""Data parallelism for the operations that sort their tokens.

Nobody sees the sort inside `experts` or `moe`, so each device can sort its own tokens. Left to the
compiler, every device would gather all tokens and repeat the same work.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from te_jax._src.base.meshes import axes_of, mesh_of

Axes = tuple[Hashable, ...]
# (x, per_token, shared, token axes) -> (y like x, what is the same on all devices)
Layer = Callable[[jax.Array, Any, Any, Axes], tuple[jax.Array, Any]]


def over_token_shards(
    layer: Layer, x: jax.Array, per_token: Any, shared: Any
) -> tuple[jax.Array, Any]:
    """Runs `layer` on each device's tokens of `x` [..., H], with all of the pytree `shared`.

    The arrays in `per_token` begin with `x`'s leading axes.
    """
    mesh = mesh_of(map(jax.typeof, jax.tree.leaves((x, per_token, shared))))
    if not mesh.explicit_axes and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes):
        return layer(x, per_token, shared, ())
    if x.size == 0:  # XLA crashes if an empty array crosses a shard_map.
        arguments = x, per_token, shared
        if mesh.explicit_axes:
            arguments = jax.reshard(arguments, jax.NamedSharding(mesh, PartitionSpec()))
        return layer(*arguments, ())
    given = jax.typeof(x).sharding.spec
    entries = _with_auto_axes([axes_of(entry) for entry in given[:-1]], x.shape, mesh)
    tokens, whole = PartitionSpec(*(entry or None for entry in entries)), PartitionSpec()

    def on_shard(x: jax.Array, per_token: Any, shared: Any) -> tuple[jax.Array, Any]:
        return layer(x, per_token, shared, sum(entries, ()))

    if mesh.manual_axes:
        # JAX cannot lower the residuals of one shard_map inside another, so keep only the inputs.
        on_shard = jax.checkpoint(on_shard)

    def sharded(x: jax.Array, per_token: Any, shared: Any) -> tuple[jax.Array, Any]:
        with jax.sharding.use_abstract_mesh(mesh):
            if mesh.explicit_axes:
                x, per_token = jax.reshard((x, per_token), PartitionSpec(*given[:-1]))
                shared = jax.reshard(shared, whole)
            y, same = jax.shard_map(
                on_shard,
                in_specs=(tokens, tokens, whole),
                out_specs=(tokens, whole),
                axis_names=frozenset(mesh.explicit_axes + mesh.auto_axes),
            )(x, per_token, shared)
            return jax.reshard(y, given) if mesh.explicit_axes else y, same

    # Without jit, shard_map would need the devices, which an array's type does not have.
    return jax.jit(sharded)(x, per_token, shared)


def _with_auto_axes(entries: list[Any], shape: tuple[int, ...], mesh: Any) -> list[Axes]:
    """Shardings on Auto axes cannot be seen, so each axis splits the first dimension it can."""
    for axis in mesh.auto_axes:
        for dim, entry in enumerate(entries):
            if shape[dim] % math.prod(mesh.shape[a] for a in (*entry, axis)) == 0:
                entries[dim] = (*entry, axis)
                break
    return entries
