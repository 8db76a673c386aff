"""Where each slot of each token lies among the rows sorted by expert."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

# For policies such as jax.checkpoint_policies.save_only_these_names.
ROUTING_NAME = "te_jax_routing"
PREACTIVATION_NAME = "te_jax_preactivation"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """A one-to-one map between used slots and rows. Unused slots and rows hold -1."""

    group_sizes: jax.Array  # [E] int32
    row_slots: jax.Array  # [R] int32: token * k + slot
    slot_rows: jax.Array  # [T, k] int32

    def window(self, start: jax.Array | int, rows: int) -> "Plan":
        """The plan for rows [start, start + rows) alone; `start` may be traced."""
        ends = jnp.cumsum(self.group_sizes, dtype=jnp.int32) - start
        sizes = jnp.clip(ends, 0, rows) - jnp.clip(ends - self.group_sizes, 0, rows)
        padded = jnp.pad(self.row_slots, (0, rows), constant_values=-1)
        shifted = self.slot_rows - start
        inside = (shifted >= 0) & (shifted < rows)
        return Plan(
            sizes.astype(jnp.int32),
            lax.dynamic_slice_in_dim(padded, start, rows),
            jnp.where(inside, shifted, -1).astype(jnp.int32),
        )
