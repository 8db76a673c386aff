"""Meshes and their axes, as types show them."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax

Axes = tuple[str, ...]


def mesh_of(avals: Iterable[Any]) -> Any:
    """The context's abstract mesh, or else the arrays'. It is empty if there is neither."""
    context = jax.sharding.get_abstract_mesh()
    meshes = [context, *(aval.sharding.mesh for aval in avals)]
    return next((mesh for mesh in meshes if not mesh.empty), context)


def axes_of(entry: Any) -> Axes:
    """One entry of a PartitionSpec as a tuple."""
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def explicit_part(spec: jax.P, mesh: Any) -> jax.P:
    """What a type can show of `spec`."""
    entries = (tuple(a for a in axes_of(e) if a in mesh.explicit_axes) for e in spec.partitions)
    return jax.P(*entries, reduced=spec.reduced)


def varying_axes(avals: Iterable[Any]) -> frozenset[Any]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def vary_over(axes: Iterable[Any], tree: Any) -> Any:
    """Inside `shard_map`, makes each array of `tree` vary over `axes`.

    The cast's transpose is the sum that a replicated array's gradient needs. So it must come before
    a `custom_vjp` function, and before a cast to a narrower dtype.
    """

    def vary(x: Any) -> Any:
        state = jax.typeof(x).manual_axis_type
        missing = set(axes) - state.varying
        # The cast from `reduced` is another one, whose transpose leaves the sum pending.
        for kind in filter(None, (missing & state.reduced, missing - state.reduced)):
            x = jax.lax.pcast(x, tuple(sorted(kind, key=str)), to="varying")
        return x

    return jax.tree.map(vary, tree)


def vary_alike(*trees: Any) -> tuple[Any, ...]:
    """`vary_over` every axis that any of the arrays varies over."""
    return vary_over(varying_axes(map(jax.typeof, jax.tree.leaves(trees))), trees)


def device_count(mesh: Any, axes: Iterable[Any]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def born_sharded(make: Callable[..., Any], settings: Any, key: jax.Array, specs: Any) -> Any:
    """`make(*settings, key)` split as `specs` say, with each device computing only its own part."""
    leaves, tree = jax.tree.flatten(specs)
    return _born_sharded(make, settings, tuple(leaves), tree, key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _born_sharded(make: Any, settings: Any, leaves: Any, tree: Any, key: jax.Array) -> Any:
    mesh, specs = jax.sharding.get_abstract_mesh(), tree.unflatten(leaves)

    def constrained(key: jax.Array) -> Any:
        return jax.lax.with_sharding_constraint(make(*settings, key), specs)

    if not mesh.explicit_axes:
        return constrained(key)
    # Only on Auto axes does a result's sharding reach back to what computes it.
    types = tree.unflatten(explicit_part(spec, mesh) for spec in leaves)
    return jax.sharding.auto_axes(constrained, axes=mesh.explicit_axes, out_sharding=types)(key)
