"""Limits, and the checks that operations make of their arguments."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.core import versions
from te_jax._src.core.call import Call
from te_jax._src.core.dtypes import FLOATS
from te_jax._src.core.meshes import mesh_of

MAX_GROUPS = 16_384
MAX_TOP_K = 64
MAX_ROWS = 2**30


def check_integer(name: str, value: Any, least: int, most: int | None = None) -> None:
    """Raises unless `value` is a static integer in [least, most]."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a static integer; got {value!r}.")
    if int(value) < least or (most is not None and int(value) > most):
        needed = f"at least {least}" if most is None else f"between {least} and {most:,}"
        raise ValueError(f"{name} must be {needed}; got {value}.")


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


def as_bool(name: str, value: Any) -> bool:
    """A static setting as a Python bool. Text is refused, since even "false" would be true."""
    if isinstance(value, str | jax.core.Tracer) or np.ndim(value):
        raise TypeError(f"{name} must be a static bool; got {value!r}.")
    return bool(value)


def as_number(name: str, value: Any) -> float:
    """A static setting, which may be a scalar of NumPy's or JAX's, as a Python float."""
    if (
        isinstance(value, str | jax.core.Tracer)
        or np.ndim(value)
        or not hasattr(value, "__float__")
    ):
        raise TypeError(f"{name} must be a static number; got {value!r}.")
    return float(value)


def is_on_host(value: Any) -> bool:
    """Whether `value` is a NumPy array, a number or a list of them, and so free to look at."""
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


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


def as_int32(name: str, value: Any) -> Any:
    """Integers of any dtype as int32, saturating. Values on the host stay there, in NumPy."""
    array: Any
    if is_on_host(value):
        # Without x64, JAX would wrap 64-bit values before they are clipped.
        array = np.asarray(value, None if np.size(value) or hasattr(value, "dtype") else np.int32)
    else:
        array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype; got {array.dtype}.")
    given, wanted = jnp.iinfo(array.dtype), jnp.iinfo(jnp.int32)
    if given.max > wanted.max:
        bounds = np.array([max(given.min, wanted.min), wanted.max], array.dtype)
        array = array.clip(*bounds)
    return array.astype(np.int32) if array.dtype != np.int32 else array


def as_mask(mask: Any, tokens: tuple[int, ...]) -> jax.Array | None:
    """`mask` as an array, which must be boolean and have one entry per token."""
    if mask is None:
        return None
    array = as_array("mask", mask)
    if array.dtype != bool:
        raise TypeError(f"mask must be boolean; got {array.dtype}.")
    if array.shape != tokens:
        raise ValueError(
            f"mask must have one entry per token, shape {list(tokens)}; got {list(array.shape)}."
        )
    return array


def check_slots(name: str, array: Any, tokens: tuple[int, ...], top_k: int | None = None) -> None:
    """Raises unless `array` has a row of slots for each token, `top_k` of them if that is given."""
    names = ["T"] if len(tokens) == 1 else [f"T{axis}" for axis in range(len(tokens))]
    sizes = dict(zip(names, tokens, strict=True)) | ({} if top_k is None else {"k": top_k})
    check_shape(name, array, " ".join([*names, "k"]), **sizes)


def as_expert_ids(
    expert_ids: Any, tokens: tuple[int, ...], num_experts: int, call: Call, top_k: int | None = None
) -> jax.Array:
    """`expert_ids` as int32 [*tokens, k], within the limits."""
    check_integer("num_experts", num_experts, 1, MAX_GROUPS)
    ids = as_int32("expert_ids", expert_ids)
    check_slots("expert_ids", ids, tokens, top_k)
    check_integer("the number of slots per token in expert_ids", ids.shape[-1], 1, MAX_TOP_K)
    check_limit("slots in expert_ids", math.prod(ids.shape), MAX_ROWS)
    return check_values(call, functools.partial(find_bad_id, "expert_ids", num_experts), ids)


def as_routing_weights(weights: Any, slots: jax.Array) -> jax.Array:
    """`weights` as a floating-point array of the shape of `slots` [..., k]."""
    array = as_float("weights", weights)
    check_slots("weights", array, slots.shape[:-1], slots.shape[-1])
    return array


def find_bad_id(name: str, num_experts: int, ids: np.ndarray) -> str | None:
    # -1 is how `route` marks a masked token, so it alone is taken as meant.
    bad = np.argwhere((ids < -1) | (ids >= num_experts))
    if not len(bad):
        return None
    where = bad[0].tolist()
    return f"{name}{where} is {ids[*where]}, but must be -1 or in [0, {num_experts})"


def check_values(
    call: Call, find_fault: Callable[..., str | None], array: Any, *others: Any
) -> jax.Array:
    """Returns the integer `array` as JAX's, checked.

    Values on the host are always checked, at once. Others are checked if the option is on, when
    the result is used. `find_fault(array, *others)` sees NumPy arrays and returns what is wrong
    with them, or None.
    """

    def check(*values: Any) -> None:
        if fault := find_fault(*map(np.asarray, values)):
            raise ValueError(f"check_values: in {call}, {fault}.")

    arrays = (array, *others)
    if call.options.check_values and any(isinstance(x, jax.core.Tracer) for x in arrays):
        # Adding the callback's zero keeps the check alive and ahead of the array's first use.
        return array + _on_every_device(check, [*map(jnp.asarray, arrays)]).astype(array.dtype)
    if call.options.check_values or is_on_host(arrays):
        check(*arrays)
    return jnp.asarray(array)


def _on_every_device(check: Callable[..., None], arrays: Sequence[jax.Array]) -> jax.Array:
    """Returns 0 once `check` has passed on every device's values.

    Each device checks them all: were one to raise alone, the others would hang in a collective.
    """
    mesh = mesh_of(map(jax.typeof, arrays))
    if mesh.empty:  # `with mesh:` leaves no trace in types.
        mesh = versions.context_manager_mesh().abstract_mesh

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
