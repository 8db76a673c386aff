"""Plans an exchange and moves rows between ranks, with our kernels and XLA's collectives."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from te_jax._src.core import versions
from te_jax._src.core.choice import Choice
from te_jax._src.ep import reference
from te_jax._src.ep.ffi import Kernels
from te_jax._src.ep.layout import Itinerary, Layout

Arrays = Sequence[jax.Array]


class Exchange:
    """One rank's side of an exchange, on the chosen kernels, stream and transport."""

    def __init__(self, choice: Choice, layout: Layout) -> None:
        self._layout = layout
        self._ragged = choice.kernel == "ragged"
        # A caller's own `compute_on` has placed everything already.
        self._annotate = choice.stream == "collective" and not versions.current_compute_type()
        self._kernels: Any = (
            reference if choice.backend == "reference" else Kernels(choice.backend, self._annotate)
        )

    def plan(self, expert_ids: jax.Array, rank: jax.Array) -> Arrays:
        """One gather of counts is all that the exchanges of both directions need to agree on."""
        own_loads = self._kernels.count(expert_ids, self._layout)
        loads = own_loads.sum(1, jnp.int32).ravel()
        with self._collective_stream():
            loads = jax.lax.all_gather(loads, self._layout.axis_name, tiled=True)
        loads = loads.reshape(self._layout.ranks, self._layout.ranks, 2)
        return self._kernels.plan(expert_ids, own_loads, loads, rank, self._layout)

    def send(self, itinerary: Itinerary, arrays: Arrays) -> Arrays:
        """[T, W] each, to [receive_rows, W]. Rows outside the segments may hold anything."""
        packed = [self._kernels.pack(x, itinerary.rows, self._layout.send_rows) for x in arrays]
        return self._move(
            packed, itinerary.sent, itinerary.received, itinerary.sizes, self._layout.receive_rows
        )

    def collect(self, itinerary: Itinerary, arrays: Arrays) -> Arrays:
        """[receive_rows, W] each, to [T, W]: the sum of what every rank has for a token."""
        packed = self._move(
            arrays, itinerary.received, itinerary.sent, itinerary.sizes, self._layout.send_rows
        )
        return [self._unpack(x, itinerary.rows) for x in packed]

    def _unpack(self, packed: jax.Array, rows: jax.Array) -> jax.Array:
        if packed.dtype.itemsize == 1:  # Floats of eight bits travel as they are, but sum wider.
            return self._kernels.unpack(packed.astype(jnp.float32), rows).astype(packed.dtype)
        return self._kernels.unpack(packed, rows)

    def _move(
        self, arrays: Arrays, source: jax.Array, target: jax.Array, sizes: jax.Array, rows: int
    ) -> Arrays:
        """Moves the `source` segments of each array to the `target` segments of `rows` rows."""
        if not any(x.size for x in arrays):
            return [jnp.zeros((rows, x.shape[1]), x.dtype) for x in arrays]
        if self._ragged:
            return [self._ragged_all_to_all(x, source, target, rows) for x in arrays]
        if self._layout.strided:
            return [self._all_to_all(x) for x in arrays]
        return self._move_in_passes(arrays, source, target, sizes, rows)

    def _move_in_passes(
        self, arrays: Arrays, source: jax.Array, target: jax.Array, sizes: jax.Array, rows: int
    ) -> Arrays:
        """Pads only a piece of each segment at a time, until the longest of all has moved."""
        step = self._layout.pass_rows
        staged = jnp.arange(self._layout.ranks * step, dtype=jnp.int32)[:, None]

        def rows_of(segments: jax.Array, number: Any) -> jax.Array:
            offsets, lengths, _ = segments[..., None]
            within = jnp.int32(number * step) + jnp.arange(step, dtype=jnp.int32)
            return jnp.where(within < lengths, offsets + within, -1).ravel()

        def one_pass(number: Any, results: Sequence[jax.Array | None]) -> Arrays:
            sources, targets = rows_of(source, number), rows_of(target, number)[:, None]
            leaving = [self._kernels.pack(x, staged, len(staged), sources=sources) for x in arrays]
            return [
                self._kernels.pack(self._all_to_all(x), targets, rows, into=result)
                for x, result in zip(leaving, results, strict=True)
            ]

        # The first pass is usually the only one, and outside the loop it can overlap other work.
        results = one_pass(0, [None] * len(arrays))
        if step == self._layout.tokens:
            return results
        return jax.lax.fori_loop(jnp.int32(1), -(-sizes.max() // step), one_pass, results)

    def _all_to_all(self, x: jax.Array) -> jax.Array:
        with self._collective_stream():
            return jax.lax.all_to_all(x, self._layout.axis_name, 0, 0, tiled=True)

    def _ragged_all_to_all(
        self, x: jax.Array, source: jax.Array, target: jax.Array, rows: int
    ) -> jax.Array:
        result = jax.lax.empty((rows, x.shape[1]), x.dtype)
        (offsets, sizes, peer_offsets), arriving_sizes = source, target[1]
        with self._collective_stream():
            return jax.lax.ragged_all_to_all(
                x,
                result,
                offsets,
                sizes,
                peer_offsets,
                arriving_sizes,
                axis_name=self._layout.axis_name,
            )

    def _collective_stream(self) -> contextlib.AbstractContextManager[Any]:
        # XLA runs collectives there by itself, and `compute_on` round one breaks its GPU compiler.
        if self._annotate:
            return set_xla_metadata(_xla_stream_annotation="collective")
        return contextlib.nullcontext()
