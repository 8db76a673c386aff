"""The FFI calls that sort and move rows on one device. reference.py says what each computes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.core import native
from te_jax._src.core.dtypes import wide_dtype
from te_jax._src.core.partitioning import Types

_SLOTS_PER_SORT_BLOCK = 2048
_MOST_SORT_BLOCKS = {"v2": 128, "cpu": 1}


def sort_slots(backend: str, results: Types, expert_ids: jax.Array) -> Sequence[jax.Array]:
    blocks = -(-expert_ids.size // _SLOTS_PER_SORT_BLOCK)
    blocks = jax.core.max_dim(1, jax.core.min_dim(blocks, _MOST_SORT_BLOCKS[backend]))
    histograms = jax.ShapeDtypeStruct((blocks, results[0].shape[0] + 1), jnp.int32)
    return native.ffi_call(f"te_sort_slots_{backend}", [*results, histograms])(expert_ids)[:-1]


def gather_rows(
    backend: str,
    results: Types,
    x: jax.Array,
    row_slots: jax.Array,
    weights: jax.Array | None,
    top_k: int,
) -> Sequence[jax.Array]:
    return native.ffi_call(f"te_gather_rows_{backend}", results)(
        x, native.or_empty(weights, wide_dtype(x.dtype)), row_slots, top_k=np.int32(top_k)
    )


def sum_slots(
    backend: str,
    results: Types,
    rows: jax.Array,
    slot_rows: jax.Array,
    weights: jax.Array | None,
    initial: jax.Array | None,
) -> Sequence[jax.Array]:
    aliases = {} if initial is None else {3: 0}
    return native.ffi_call(f"te_sum_slots_{backend}", results, input_output_aliases=aliases)(
        rows,
        native.or_empty(weights, wide_dtype(rows.dtype)),
        slot_rows,
        native.or_empty(initial, rows.dtype),
    )


def slot_dots(
    backend: str, results: Types, rows: jax.Array, x: jax.Array, slot_rows: jax.Array
) -> Sequence[jax.Array]:
    return native.ffi_call(f"te_slot_dots_{backend}", results)(rows, x, slot_rows)
