"""Where each slot of each token lies among the rows sorted by expert."""

import dataclasses

import jax
import jax.numpy as jnp

from te_jax._src.core.arrays import take
from te_jax._src.core.dtypes import widen


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """A one-to-one map between used slots and rows. Unused slots and rows hold -1."""

    group_sizes: jax.Array  # [E] int32
    row_slots: jax.Array  # [R] int32: token * k + slot
    slot_rows: jax.Array  # [T, k] int32

    @property
    def used(self) -> jax.Array:
        """[R]: whether a row belongs to a group."""
        return self.row_slots >= 0

    @property
    def row_tokens(self) -> jax.Array:
        """[R]: each row's token, or -1."""
        return self.row_slots // self.slot_rows.shape[1]

    def of_rows(self, per_slot: jax.Array) -> jax.Array:
        """[R]: each row's entry of `per_slot` [T, k], or zero."""
        return take(per_slot.ravel(), self.row_slots)

    def weighted(self, rows: jax.Array, weights: jax.Array | None) -> jax.Array:
        """Each of `rows` [R, N] times its entry of any `weights` [T, k]."""
        if weights is None:
            return rows
        return (widen(rows) * self.of_rows(weights)[:, None]).astype(rows.dtype)

    def window(self, start: jax.Array | int, rows: int) -> "Plan":
        """The plan for rows [start, start + rows) alone; `start` may be traced."""
        ends = jnp.cumsum(self.group_sizes, dtype=jnp.int32) - start
        sizes = jnp.clip(ends, 0, rows) - jnp.clip(ends - self.group_sizes, 0, rows)
        padded = jnp.pad(self.row_slots, (0, rows), constant_values=-1)
        shifted = self.slot_rows - start
        inside = (shifted >= 0) & (shifted < rows)
        return Plan(
            sizes.astype(jnp.int32),
            # XLA would fuse a slice with the kernel that reads it, and capture neither in a graph.
            padded[start + jnp.arange(rows, dtype=jnp.int32)],
            jnp.where(inside, shifted, -1).astype(jnp.int32),
        )
