"""The activations of some families that the kernels do not have, and so do not fuse."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class CappedSwiGLU:
    """`min(silu(gate), limit) * clip(up, -limit, limit)`. `SwiGLU` clamps the gate before silu."""

    limit: float

    def __call__(self, rows: jax.Array) -> jax.Array:
        gate, up = jnp.split(rows, 2, axis=-1)
        gate = jax.nn.silu(gate)
        # Selecting passes the whole gradient at the limit, where jnp.clip would halve it.
        gate = jnp.where(gate > self.limit, self.limit, gate)
        return gate * jnp.where(jnp.abs(up) > self.limit, self.limit * jnp.sign(up), up)


@dataclasses.dataclass(frozen=True)
class SoftcappedSwiGLU:
    """`cap(gate) * sigmoid(gate) * cap(up)`, where `cap(x)` is `c * tanh(x / c)`."""

    gate_cap: float
    up_cap: float

    def __call__(self, rows: jax.Array) -> jax.Array:
        gate, up = jnp.split(rows, 2, axis=-1)
        capped = jnp.tanh(gate / self.gate_cap) * jnp.tanh(up / self.up_cap)
        return self.gate_cap * self.up_cap * capped * jax.nn.sigmoid(gate)
