"""Rounding to block-scaled e4m3. The primitives have no derivatives: gradient rules call them."""

import string
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.core import native
from te_jax._src.core.arrays import blank_if_debugging
from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, select_native
from te_jax._src.core.partitioning import Partitioning, Types
from te_jax._src.core.primitive import Primitive
from te_jax._src.formats.blocks import (
    ALIGNMENT,
    BLOCK,
    num_blocks,
    pad_halves,
    pad_to,
    unpad_halves,
)
from te_jax._src.formats.quantized import E4M3, QuantizedRows, QuantizedWeights
from te_jax._src.permute.plan import Plan

_LARGEST = 448
_TINY = 2.0**-100  # Keeps the scale of a block of zeros invertible.


class _Rows(NamedTuple):
    x: Any  # [T, K]
    plan: Any  # A Plan by which to sort them, or None


class _Weights(NamedTuple):
    w: Any  # [..., K, N]


def quantize_rows(x: jax.Array, plan: Plan | None = None, *, call: Call) -> QuantizedRows:
    """Quantises x [T,K]. With a `plan` it also sorts it, and the unused rows may hold anything."""
    return QuantizedRows(*_rows_p(_Rows(x, plan), call=call))


def quantize_weights(w: jax.Array, *, gated: bool = False, call: Call) -> QuantizedWeights:
    """Quantises [..., K, N]."""
    # Halves of whole blocks need no special care, so their N can be split among devices.
    has_gap = gated and w.shape[-1] % (2 * BLOCK) != 0
    values, scales = _weights_p(_Weights(w), gated=has_gap, call=call)
    return QuantizedWeights(values, scales, w.shape[-2], gated)


def row_types(m: int, k: int) -> Types:
    """The types of the values and the scales of a quantised [M,K]."""
    return [
        jax.ShapeDtypeStruct((m, k + -k % ALIGNMENT), E4M3),
        jax.ShapeDtypeStruct((num_blocks(k), m), np.float32),
    ]


def partition_blocks(
    operands: Any, dims: Mapping[str, str], results: str, letters: str, k: int, **options: Any
) -> Partitioning:
    """K can be split only if it has no padding, which would differ among the arrays."""
    letters = letters.replace("k", "") if k % BLOCK else letters
    return Partitioning.of(operands, dims, results, letters, block=BLOCK, **options)


def _round(blocks: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The values and scales of blocks that extend along `axes`."""
    blocks = blocks.astype(jnp.float32)
    # Magnitudes order like their bits, with NaN last. XLA's floating-point maximum can drop a NaN.
    bits = jax.lax.bitcast_convert_type(jnp.abs(blocks), jnp.int32).max(axes, keepdims=True)
    largest = jax.lax.bitcast_convert_type(bits, jnp.float32)
    scales = jnp.where(largest < _TINY, _TINY, largest) * np.float32(1 / _LARGEST)
    return (blocks * (1 / scales)).astype(E4M3), scales.squeeze(axes)


def _rows_results(operands: _Rows, *, call: Call) -> Types:
    x, plan = operands
    return row_types((x if plan is None else plan.row_slots).shape[0], x.shape[1])


def _run_rows(choice: Choice, results: Types, operands: _Rows, *, call: Call) -> list[jax.Array]:
    x, plan = operands
    if choice.backend == "v2" and x.size and results[0].size:
        slot_rows = native.or_empty(None if plan is None else plan.slot_rows, np.int32)
        values, scales = native.ffi_call("te_quantize_rows_v2", results)(x, slot_rows)
        if plan is None:
            return [values, scales]
        return [
            blank_if_debugging(values, plan.used),
            blank_if_debugging(scales, plan.used, axis=1),
        ]
    padded_k, blocks = results[0].shape[1], results[1].shape[0]
    values, scales = _round(pad_to(x, BLOCK).reshape(len(x), blocks, BLOCK), (2,))
    rows = QuantizedRows(values.reshape(len(x), blocks * BLOCK)[:, :padded_k], scales.T)
    return list(rows if plan is None else rows.take(plan.row_tokens))


def _partition_rows(operands: _Rows, *, call: Call) -> Partitioning:
    letters = "mk" if operands.plan is None else "_k"
    results = f"{letters},K{letters[0]}"
    return partition_blocks(
        operands, {"x": letters}, results, letters.strip("_"), operands.x.shape[1]
    )


_rows_p = Primitive(
    "te_quantize_rows",
    results=_rows_results,
    select=select_native,
    run=_run_rows,
    partition=_partition_rows,
)


def _weights_results(operands: _Weights, *, gated: bool, call: Call) -> Types:
    *leading, k, n = operands.w.shape
    return [
        jax.ShapeDtypeStruct((*leading, n, k + -k % ALIGNMENT), E4M3),
        jax.ShapeDtypeStruct((*leading, num_blocks(n, gated), num_blocks(k)), np.float32),
    ]


def _run_weights(
    choice: Choice, results: Types, operands: _Weights, *, gated: bool, call: Call
) -> list[jax.Array]:
    (w,) = operands
    *leading, k, n = w.shape
    if choice.backend == "v2" and w.size:
        stack = w.reshape(-1, k, n)
        types = [t.update(shape=(len(stack), *t.shape[-2:])) for t in results]
        outputs = native.ffi_call("te_quantize_weights_v2", types)(stack, gated=gated)
        return [output.reshape(t.shape) for output, t in zip(outputs, results, strict=True)]
    nb, kb = results[1].shape[-2:]
    w = pad_halves(w.mT, -2) if gated else pad_to(w.mT, BLOCK, -2)
    values, scales = _round(pad_to(w, BLOCK).reshape(*leading, nb, BLOCK, kb, BLOCK), (-3, -1))
    values = values.reshape(*leading, nb * BLOCK, kb * BLOCK)[..., : results[0].shape[-1]]
    return [unpad_halves(values, n, -2) if gated else values[..., :n, :], scales]


def _partition_weights(operands: _Weights, *, gated: bool, call: Call) -> Partitioning:
    g, k = string.ascii_lowercase[: operands.w.ndim - 2], operands.w.shape[-2]
    letters = f"{g}k" if gated else f"{g}nk"
    return partition_blocks(operands, {"w": f"{g}kn"}, f"{g}nk,{g}NK", letters, k)


_weights_p = Primitive(
    "te_quantize_weights",
    results=_weights_results,
    select=select_native,
    run=_run_weights,
    partition=_partition_weights,
)
