"""Limits, and the checks that operations make of their arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.base.call import Call
from te_jax._src.base.meshes import mesh_of

MAX_GROUPS = 16_384
MAX_TOP_K = 64
MAX_ROWS = 2**30

FLOATS = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))


def check_shape(name: str, array: Any, dims: str, **sizes: Any) -> tuple[Any, ...]:
    """Returns the shape, if it fits `dims`: `g, _, n = check_shape("rhs", rhs, "G K N", K=k)`."""
    names, shape = dims.split(), tuple(array.shape)
    if len(shape) != len(names) or any(
        sizes.get(d, n) != n for d, n in zip(names, shape, strict=True)
    ):
        known = ", ".join(f"{d}={sizes[d]}" for d in names if d in sizes)
        needed = f"[{', '.join(names)}]" + (f" with {known}" if known else "")
        raise ValueError(f"{name} must have shape {needed}; got {list(shape)}.")
    return shape


def check_limit(what: str, count: Any, limit: int) -> None:
    """Refuses more than `limit` of `what`, such as "rows in lhs". Symbolic sizes pass."""
    if not jax.export.is_symbolic_dim(count) and count > limit:
        raise ValueError(f"At most {limit:,} {what} are supported; got {count:,}.")


def check_float_dtype(name: str, dtype: Any) -> None:
    if np.dtype(dtype) not in FLOATS:
        raise TypeError(
            f"{name} must be bfloat16, float16, float32 or float64; got {np.dtype(dtype)}."
        )


def as_array(name: str, value: Any) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array; got {type(value).__name__}.") from error


def as_float(name: str, value: Any) -> jax.Array:
    """`value` as an array, which must have one of the four floating dtypes."""
    array = as_array(name, value)
    check_float_dtype(name, array.dtype)
    return array


def as_int32(name: str, value: Any) -> jax.Array:
    """Integers of any dtype as int32, saturating. An int32 array is returned as it is."""
    array: Any
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        # Stay in NumPy: without x64, JAX would wrap 64-bit values before they are clipped.
        array = np.asarray(value, None if np.size(value) or hasattr(value, "dtype") else np.int32)
    else:
        array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype; got {array.dtype}.")
    given, wanted = jnp.iinfo(array.dtype), jnp.iinfo(jnp.int32)
    if given.max > wanted.max:
        bounds = np.array([max(given.min, wanted.min), wanted.max], array.dtype)
        array = array.clip(*bounds)
    return jnp.asarray(array.astype(np.int32) if array.dtype != np.int32 else array)


def check_values(
    call: Call, find_fault: Callable[..., str | None], array: jax.Array, *others: jax.Array
) -> jax.Array:
    """Returns the integer `array`. If the option is on, using it first checks it on the host.

    `find_fault(array, *others)` sees NumPy arrays and returns what is wrong with them, or None.
    """
    if not call.options.check_values:
        return array

    def check(*values: Any) -> None:
        if fault := find_fault(*map(np.asarray, values)):
            raise ValueError(f"check_values: in {call}, {fault}.")

    arrays = (array, *others)
    if not any(isinstance(x, jax.core.Tracer) for x in arrays):
        check(*arrays)
        return array
    # Adding the callback's zero keeps the check alive and ahead of the array's first use.
    return array + _on_every_device(check, arrays).astype(array.dtype)


def _on_every_device(check: Callable[..., None], arrays: Sequence[jax.Array]) -> jax.Array:
    """Returns 0 once `check` has passed on every device's values.

    Each device checks them all: were one to raise alone, the others would hang in a collective.
    """
    mesh = mesh_of(map(jax.typeof, arrays))

    def check_each(*stacks: Any) -> np.ndarray:
        for values in zip(*stacks, strict=True):
            check(*values)
        return np.zeros((), np.int32)

    def gather_and_check(*arrays: jax.Array) -> jax.Array:
        axes = mesh.manual_axes
        stacks = [jax.lax.all_gather(x, axes) if axes else x[None] for x in arrays]
        zero = jax.ShapeDtypeStruct((), np.int32)
        return jax.pure_callback(check_each, zero, *stacks, vmap_method="sequential")

    others = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    if not others:
        return gather_and_check(*arrays)
    whole = jax.sharding.PartitionSpec()
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            arrays = [jax.reshard(x, whole) for x in arrays]
        return jax.shard_map(gather_and_check, in_specs=whole, out_specs=whole, axis_names=others)(
            *arrays
        )
