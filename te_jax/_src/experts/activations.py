"""The experts' activation functions. cc/base/activations.h has the same kinds for the kernels."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.core import checks
from te_jax._src.core.dtypes import widen


@dataclasses.dataclass(frozen=True)
class SwiGLU:
    """`g * sigmoid(alpha * g) * (u + up_bias)`, of the gate half g and the up half u.

    Attributes:
      alpha: The sigmoid's slope.
      limit: If given, g is first clamped to at most this, and u to within plus or minus it.
      up_bias: Added to u after any clamping.
    """

    alpha: float = 1.0
    limit: float | None = None
    up_bias: float = 0.0

    kind: ClassVar[str] = "swiglu"
    is_gated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in "alpha", "up_bias", *["limit"] * (self.limit is not None):
            value = checks.as_number(name, getattr(self, name))
            if not math.isfinite(value):
                raise ValueError(f"{name} must be finite; got {value}.")
            object.__setattr__(self, name, value)
        if self.limit is not None and self.limit <= 0:
            raise ValueError(f"limit must be positive, or None for no limit; got {self.limit}.")

    def function(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        if self.limit is not None:
            # Selecting passes the whole gradient at the limit, where jnp.clip would halve it.
            gate = jnp.where(gate > self.limit, self.limit, gate)
            up = jnp.where(jnp.abs(up) > self.limit, self.limit * jnp.sign(up), up)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + self.up_bias)


@dataclasses.dataclass(frozen=True)
class Fixed:
    """A built-in activation with no parameters. `function` takes the gate and up halves, or x."""

    kind: str
    is_gated: bool
    function: Callable[..., jax.Array] = dataclasses.field(repr=False)


# What the fused kernels can apply.
BuiltIn = SwiGLU | Fixed

BUILT_IN: dict[str, BuiltIn] = {
    "swiglu": SwiGLU(),
    "geglu": Fixed("geglu", True, lambda gate, up: jax.nn.gelu(gate) * up),
    "clamped_swiglu": SwiGLU(alpha=1.702, limit=7.0, up_bias=1.0),
    "gelu": Fixed("gelu", False, jax.nn.gelu),
    "relu": Fixed("relu", False, jax.nn.relu),
    "squared_relu": Fixed("squared_relu", False, lambda x: jnp.square(jax.nn.relu(x))),
}

# As a caller gives it.
Activation = str | SwiGLU | Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Own:
    """A caller's function, without any arrays that it holds as a pytree. Those travel as operands.

    Attributes:
      structure: Its pytree's.
      leaves: Its pytree's, with None for each array until `holding` puts them back.
      is_gated: Whether it halves the width.
      program: What it computed when last traced, since the same object may change.
      closure: The types of the arrays that it closes over, which we cannot pass on.
    """

    structure: Any
    leaves: tuple[Any, ...]
    is_gated: bool = False
    program: str = ""
    closure: tuple[Any, ...] = ()

    def holding(self, arrays: Sequence[jax.Array]) -> "Own":
        rest = iter(arrays)
        leaves = tuple(next(rest) if leaf is None else leaf for leaf in self.leaves)
        return dataclasses.replace(self, leaves=leaves)

    def __call__(self, rows: jax.Array) -> jax.Array:
        return self.structure.unflatten(self.leaves)(rows)


def is_cacheable(activation: BuiltIn | Own) -> bool:
    """Whether a program that was traced with `activation` serves whenever it is equal."""
    if not isinstance(activation, Own):
        return True
    return not activation.closure and all(isinstance(leaf, Hashable) for leaf in activation.leaves)


def resolve(activation: Activation, width: int) -> tuple[BuiltIn | Own, list[jax.Array]]:
    """The activation that makes F = `width` columns, and the arrays that it holds."""
    if isinstance(activation, SwiGLU):
        return activation, []
    if isinstance(activation, str) and activation in BUILT_IN:
        return BUILT_IN[activation], []
    if not callable(activation):
        names = ", ".join(BUILT_IN)
        raise ValueError(
            f"activation must be a function, a SwiGLU or one of {names}; got {activation!r}."
        )
    leaves, structure = jax.tree.flatten(activation)
    arrays = [jnp.asarray(leaf) for leaf in leaves if _is_array(leaf)]
    own = Own(structure, tuple(None if _is_array(leaf) else leaf for leaf in leaves))
    return _probed(own, arrays, width), arrays


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _probed(own: Own, arrays: Sequence[jax.Array], width: int) -> Own:
    failures = []
    # It may have arrays that fit only one of the two widths.
    for given in 2 * width, width:
        row = jax.ShapeDtypeStruct((1, given), jnp.float32)
        try:
            traced = jax.make_jaxpr(lambda row, arrays: own.holding(arrays)(row))(row, arrays)
        except (TypeError, ValueError) as error:
            failures.append(f"on [1, {given}] it raises: {error}")
            continue
        shape = traced.out_avals[0].shape
        if shape in ((1, width), (1, given)):
            closure = tuple(map(jax.typeof, traced.consts))
            is_gated = shape != (1, given)
            return dataclasses.replace(own, is_gated=is_gated, program=str(traced), closure=closure)
        failures.append(f"it maps [1, {given}] to {list(shape)}")
    raise ValueError(f"activation must keep or halve the last axis, but {', and '.join(failures)}")


def input_width(activation: BuiltIn | Own, width: int) -> int:
    """The W from which `activation` makes F = `width` columns: 2F if it is gated, else F."""
    return 2 * width if activation.is_gated else width


def activate(activation: BuiltIn | Own, preactivation: jax.Array) -> jax.Array:
    """Maps [R, W] to [R, F] of the same dtype, computing in at least float32."""
    wide = widen(preactivation)
    if isinstance(activation, Own):
        return activation(wide).astype(preactivation.dtype)
    halves = jnp.split(wide, 2 if activation.is_gated else 1, axis=-1)
    return activation.function(*halves).astype(preactivation.dtype)


def activate_rows(activation: Own, preactivation: jax.Array, used: jax.Array) -> jax.Array:
    """`activate` on the rows where `used` [R] holds, with zeros in the others.

    A caller's function may be singular at an unused row, whose zero cotangent would then give NaN
    to its parameters. So it sees a used row there, or else unremarkable values.
    """
    rows, width = preactivation.shape
    if rows == 0:
        return activate(activation, preactivation)
    used = used[:, None]
    first = used & (jnp.cumsum(used, 0, jnp.int32) == 1)
    stand_in = jnp.where(
        used.any(),
        jnp.where(first, jax.lax.stop_gradient(preactivation), 0).sum(0, keepdims=True),
        jnp.linspace(0.25, 0.75, width, dtype=jnp.float32).astype(preactivation.dtype)[None],
    )
    return jnp.where(used, activate(activation, jnp.where(used, preactivation, stand_in)), 0)
