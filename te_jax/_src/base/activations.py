"""The experts' activation functions."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

ActivationName = Literal["swiglu", "geglu", "clamped_swiglu", "gelu", "relu", "squared_relu"]
Activation = ActivationName | Callable[[jax.Array], jax.Array]

_CLAMP_LIMIT = 7.0
_CLAMPED_SLOPE = 1.702


def _clamped_swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    # Selecting passes the whole gradient at the limit, where jnp.clip would halve it.
    gate = jnp.where(gate > _CLAMP_LIMIT, _CLAMP_LIMIT, gate)
    up = jnp.where(jnp.abs(up) > _CLAMP_LIMIT, _CLAMP_LIMIT * jnp.sign(up), up)
    return (up + 1) * gate * jax.nn.sigmoid(_CLAMPED_SLOPE * gate)


class BuiltIn(NamedTuple):
    """An activation that the fused kernels know by `code`."""

    code: int
    inputs: int  # 2 for a gate half and an up half
    function: Callable[..., jax.Array]


BUILT_IN = {
    "swiglu": BuiltIn(0, 2, lambda gate, up: jax.nn.silu(gate) * up),
    "geglu": BuiltIn(1, 2, lambda gate, up: jax.nn.gelu(gate) * up),
    "clamped_swiglu": BuiltIn(2, 2, _clamped_swiglu),
    "gelu": BuiltIn(3, 1, jax.nn.gelu),
    "relu": BuiltIn(4, 1, jax.nn.relu),
    "squared_relu": BuiltIn(5, 1, lambda x: jnp.square(jax.nn.relu(x))),
}


def wide_dtype(dtype: Any) -> Any:
    """The dtype in which values of `dtype` are computed on."""
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def widen(x: jax.Array) -> jax.Array:
    return x.astype(wide_dtype(x.dtype))


def activate(activation: Activation, preactivation: jax.Array) -> jax.Array:
    """Maps [R, W] to [R, F] of the same dtype, computing in at least float32."""
    wide = widen(preactivation)
    if callable(activation):
        result = activation(wide)
    else:
        _, inputs, function = BUILT_IN[activation]
        result = function(*jnp.split(wide, inputs, axis=-1))
    return result.astype(preactivation.dtype)


def check_activation(activation: Activation) -> None:
    """Raises unless `activation` is a known name or a function."""
    if not callable(activation) and activation not in list(BUILT_IN):
        raise ValueError(
            f"activation must be a function or one of {', '.join(BUILT_IN)}; got {activation!r}."
        )


def input_width(activation: Activation, width: int) -> int:
    """The W from which `activation` makes F = `width` columns: 2F if it is gated, else F."""
    check_activation(activation)
    if not callable(activation):
        return BUILT_IN[activation].inputs * width
    result = jax.eval_shape(activation, jax.ShapeDtypeStruct((1, 2 * width), jnp.float32))
    if result.shape not in ((1, width), (1, 2 * width)):
        raise ValueError(
            "activation must keep or halve the last axis, but maps "
            f"[1, {2 * width}] to {list(result.shape)}."
        )
    return 2 * width if result.shape == (1, width) else width
