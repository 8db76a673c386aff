"""Routing, sorting and row movement on one device: the choice of backend, and the FFI calls."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.backends import routing_reference as reference
from te_jax._src.backends.choice import Choice, Target, select_native
from te_jax._src.backends.native_gemm import or_empty
from te_jax._src.base.call import Call
from te_jax._src.base.router import RouterConfig

Types = Sequence[jax.ShapeDtypeStruct]

# A GPU routes with one warp for each share of the tokens; 4096 warps fill an H100.
_MOST_ROUTE_SHARES = {"v2": 4096, "cpu": 16}
_MOST_PARTIAL_SUMS = 2**21
# Rows of scratch with which a share works through one token.
_ROUTE_WORK_ROWS = 3
_SLOTS_PER_SORT_BLOCK = 2048
_MOST_SORT_BLOCKS = {"v2": 128, "cpu": 1}


def or_absent(array: jax.Array | None, dtype: Any) -> Any:
    """The primitives take a scalar for an operand that is left out.

    An empty array would do, but XLA's partitioner crashes if one is saved across a `shard_map`.
    """
    return np.zeros((), dtype) if array is None else array.astype(dtype)


def is_absent(array: Any) -> bool:
    return array.ndim == 0


def for_handler(*operands: jax.Array) -> list[Any]:
    """`operands` with the absent ones as the FFI handlers take them."""
    return [or_empty(or_none(operand), operand.dtype) for operand in operands]


def or_none(array: jax.Array) -> jax.Array | None:
    return None if is_absent(array) else array


def select(target: Target, *_: Any, call: Call, **__: Any) -> Choice:
    """The backend of every operation here."""
    if call.options.grouped_gemm_backend == "reference":
        return Choice("reference", "grouped_gemm_backend is reference")
    return select_native(target)


def _shares(work: Any, most: int) -> Any:
    return jax.core.max_dim(1, jax.core.min_dim(work, most))


def route(
    choice: Choice,
    results: Types,
    logits: jax.Array,
    bias: jax.Array,
    mask: jax.Array,
    *,
    router: RouterConfig,
    call: Call,
) -> Sequence[jax.Array]:
    if choice.backend == "reference":
        ids, weights, sums = reference.route(logits, or_none(bias), or_none(mask), router)
        return [ids, weights, *sums]
    tokens, num_experts = logits.shape
    most = min(_MOST_ROUTE_SHARES[choice.backend], _MOST_PARTIAL_SUMS // num_experts)
    shares = _shares(tokens, most)
    partial_sums = [jax.ShapeDtypeStruct((shares, *t.shape), t.dtype) for t in results[2:]]
    scratch = jax.ShapeDtypeStruct((shares, _ROUTE_WORK_ROWS, num_experts), jnp.uint32)
    ids, weights, *parts, _ = jax.ffi.ffi_call(
        f"te_route_{choice.backend}", [*results[:2], *partial_sums, scratch]
    )(
        *for_handler(logits, bias, mask),
        sigmoid=router.score == "sigmoid",
        normalize=bool(router.normalize),
        scale=np.float32(router.scale),
        num_groups=np.int32(router.num_groups),
        top_groups=np.int32(router.top_groups),
        top_per_group=np.int32(router.top_per_group),
    )
    # XLA fuses these sums with the losses, or drops them where nothing reads the statistics.
    return [ids, weights, *(part.sum(0, dtype=part.dtype) for part in parts)]


def sort_slots(
    choice: Choice, results: Types, expert_ids: jax.Array, *, num_experts: int, call: Call
) -> Sequence[jax.Array]:
    if choice.backend == "reference":
        return reference.sort_slots(expert_ids, num_experts)
    most = _MOST_SORT_BLOCKS[choice.backend]
    blocks = _shares(-(-expert_ids.size // _SLOTS_PER_SORT_BLOCK), most)
    histograms = jax.ShapeDtypeStruct((blocks, num_experts + 1), jnp.int32)
    target = f"te_sort_slots_{choice.backend}"
    return jax.ffi.ffi_call(target, [*results, histograms])(expert_ids)[:-1]


def gather_rows(
    choice: Choice,
    results: Types,
    x: jax.Array,
    weights: jax.Array,
    row_slots: jax.Array,
    slot_rows: jax.Array,
    *,
    call: Call,
) -> Sequence[jax.Array]:
    top_k = slot_rows.shape[1]
    if choice.backend == "reference":
        return [reference.gather_rows(x, row_slots, or_none(weights), top_k)]
    target = f"te_gather_rows_{choice.backend}"
    return jax.ffi.ffi_call(target, results)(
        *for_handler(x, weights, row_slots), top_k=np.int32(top_k)
    )


def sum_slots(
    choice: Choice,
    results: Types,
    rows: jax.Array,
    weights: jax.Array,
    row_slots: jax.Array,
    slot_rows: jax.Array,
    initial: jax.Array,
    *,
    call: Call,
) -> Sequence[jax.Array]:
    if choice.backend == "reference":
        return [reference.sum_slots(rows, slot_rows, or_none(weights), or_none(initial))]
    aliases = {} if is_absent(initial) else {3: 0}
    target = f"te_sum_slots_{choice.backend}"
    return jax.ffi.ffi_call(target, results, input_output_aliases=aliases)(
        *for_handler(rows, weights, slot_rows, initial)
    )


def slot_dots(
    choice: Choice,
    results: Types,
    rows: jax.Array,
    x: jax.Array,
    row_slots: jax.Array,
    slot_rows: jax.Array,
    *,
    call: Call,
) -> Sequence[jax.Array]:
    if choice.backend == "reference":
        return [reference.slot_dots(rows, x, slot_rows)]
    return jax.ffi.ffi_call(f"te_slot_dots_{choice.backend}", results)(rows, x, slot_rows)
