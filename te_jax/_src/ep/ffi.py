"""The `te_ep_*` FFI calls. reference.py says in plain JAX what each computes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.core import native, versions
from te_jax._src.core.native import or_empty
from te_jax._src.ep.layout import Layout

# The kernels cut the tokens into runs of about this length, and work on those side by side.
_TOKENS_PER_RUN = 256
_MAX_RUNS = 256


def plan_types(layout: Layout) -> list[jax.ShapeDtypeStruct]:
    """The types of an `Itinerary`'s fields, of the kept ids and of the count of needed slots."""
    slots, segments = (layout.tokens, layout.top_k), (3, layout.ranks)
    rows, sizes = (layout.tokens, layout.copies), (layout.ranks, layout.ranks)
    shapes = [rows, segments, segments, sizes, slots, ()]
    return [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The calls of the backend "cpu" or "v2", on the collective stream if `annotate` is set."""

    backend: str
    annotate: bool

    def count(self, expert_ids: jax.Array, layout: Layout) -> jax.Array:
        runs = min(max(1, -(-layout.tokens // _TOKENS_PER_RUN)), _MAX_RUNS)
        loads = jax.ShapeDtypeStruct((layout.ranks, runs, 2), jnp.int32)
        experts_per_rank = np.int32(layout.experts_per_rank)
        return self._launch("count", loads, expert_ids, experts_per_rank=experts_per_rank)

    def plan(
        self,
        expert_ids: jax.Array,
        own_loads: jax.Array,
        loads: jax.Array,
        rank: jax.Array,
        layout: Layout,
    ) -> list[jax.Array]:
        types = plan_types(layout)
        ends = np.cumsum([t.size for t in types])
        flat = self._launch(
            "plan",
            jax.ShapeDtypeStruct((int(ends[-1]),), jnp.int32),
            expert_ids,
            own_loads,
            loads,
            rank,
            experts_per_rank=np.int32(layout.experts_per_rank),
            capacity=np.int32(layout.max_slots),
            strided=layout.strided,
        )
        parts = jnp.split(flat, ends[:-1])
        return [part.reshape(t.shape) for part, t in zip(parts, types, strict=True)]

    def pack(
        self,
        x: jax.Array,
        targets: jax.Array,
        rows: int,
        *,
        sources: jax.Array | None = None,
        into: jax.Array | None = None,
    ) -> jax.Array:
        packed = jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype)
        operands = x, or_empty(sources, jnp.int32), targets, or_empty(into, x.dtype)
        return self._launch("pack", packed, *operands, aliases=None if into is None else {3: 0})

    def unpack(self, packed: jax.Array, rows: jax.Array) -> jax.Array:
        sums = jax.ShapeDtypeStruct((rows.shape[0], packed.shape[1]), packed.dtype)
        weights = initial = or_empty(None, packed.dtype)
        return self._launch("unpack", sums, packed, weights, rows, initial)

    def _launch(
        self,
        name: str,
        result: jax.ShapeDtypeStruct,
        *operands: jax.Array,
        aliases: dict[int, int] | None = None,
        **attributes: Any,
    ) -> jax.Array:
        def thunk() -> jax.Array:
            target = f"te_ep_{name}_{self.backend}"
            call = native.ffi_call(target, result, input_output_aliases=aliases)
            return call(*operands, **attributes)

        return versions.compute_on("gpu_stream:collective", thunk) if self.annotate else thunk()
