"""How the Flax layers update their selection bias."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp

from te_jax._src.core import versions
from te_jax._src.router.bias import update_selection_bias

AxisName = Hashable | Sequence[Hashable]

DEFAULT_RATE = 1e-3


def as_axis_names(axis_name: AxisName | None) -> tuple[Hashable, ...] | None:
    if axis_name is None:
        return None
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def updated_bias(
    bias: jax.Array, counts: jax.Array, rate: float, axis_name: AxisName | None
) -> jax.Array:
    """The selection bias after a step on the counts of all replicas, in float32."""
    bias = jnp.asarray(bias, jnp.float32)  # A checkpoint may have put back a narrower one.
    bound = versions.bound_axis_names()
    axes = as_axis_names(axis_name)
    if axes is None:
        axes = _replica_axes(bias, counts, bound)
    elif any(axis not in bound for axis in axes):
        raise ValueError(
            "axis_name must name axes of an enclosing pmap, shard_map or vmap, which here are "
            f"{bound}; got {axis_name!r}. Under jit alone, leave it out."
        )
    for axis in axes:  # One psum refuses a mix of axes along which counts do and do not vary.
        counts = jax.lax.psum(counts, axis)
    return update_selection_bias(bias, counts, rate)


def _replica_axes(
    bias: jax.Array, counts: jax.Array, bound: Sequence[Hashable]
) -> tuple[Hashable, ...]:
    """The axes along which one bias meets different tokens, if the types prove which they are."""

    def varies(value: jax.Array, axis: Hashable) -> bool:
        return axis in jax.typeof(value).manual_axis_type.varying

    def is_shared(axis: Hashable) -> bool:
        # Types say nothing of an axis whose own index they do not show as varying.
        return varies(jax.lax.axis_index(axis), axis) and not varies(bias, axis)

    if unknown := [a for a in bound if jax.lax.axis_size(a) > 1 and not is_shared(a)]:
        raise ValueError(
            f"update_bias=True cannot tell whether the mapped axes {unknown} hold replicas of this "
            "layer, whose biases would drift apart. Give the layer axis_name: the axes of the "
            "replicas, as pmap, shard_map or vmap names them, or () if there are none."
        )
    return tuple(axis for axis in bound if varies(counts, axis))
