"""Plain JAX on arrays of tokens, which have any leading axes and any sharding."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from te_jax._src.core.checks import check_shape
from te_jax._src.core.meshes import mesh_of


def shape_as_rows(name: str, array: jax.Array, dims: str, **sizes: int) -> tuple[int, ...]:
    """`check_shape` of the array with its leading axes merged."""
    shape = (math.prod(array.shape[:-1]), array.shape[-1]) if array.ndim else ()
    return check_shape(name, jax.ShapeDtypeStruct(shape, array.dtype), dims, **sizes)


def as_rows(array: jax.Array) -> jax.Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def whole(arrays: Any) -> Any:
    """Gathers a pytree's arrays over any Explicit axes."""
    mesh = mesh_of(map(jax.typeof, jax.tree.leaves(arrays)))
    sharding = jax.NamedSharding(mesh, PartitionSpec())
    return jax.reshard(arrays, sharding) if mesh.explicit_axes else arrays


def left_to_compiler(function: Callable[..., Any], *arrays: Any, specs: Any = None) -> Any:
    """Calls `function` as if every axis were Auto. Its results are split by `specs`, or whole.

    On Explicit axes, JAX refuses most gathers, scatters and reshapes.
    """
    mesh = mesh_of(map(jax.typeof, jax.tree.leaves(arrays)))
    if not mesh.explicit_axes:
        return function(*arrays)
    specs = PartitionSpec() if specs is None else specs
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(
            *arrays
        )
