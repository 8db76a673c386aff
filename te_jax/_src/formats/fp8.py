"""Rounding to block-scaled e4m3. The primitives have no derivatives: gradient rules call them."""

import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.core import native, versions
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
from te_jax._src.formats.transposed import Transposed
from te_jax._src.permute.plan import Plan

_LARGEST = 448
_TINY = 2.0**-100  # Keeps the scale of a block of zeros invertible.


class _Rows(NamedTuple):
    x: Any  # [T, K]
    plan: Any  # A Plan by which to sort them, or None


class _Weights(NamedTuple):
    parts: Any  # A tuple of one [..., K, N], or of a gate's and an up projection's


def quantize_rows(x: jax.Array, plan: Plan | None = None, *, call: Call) -> QuantizedRows:
    """Quantises x [T,K]. With a `plan` it also sorts it, and the unused rows may hold anything."""
    return QuantizedRows(*_rows_p(_Rows(x, plan), call=call))


def quantize_weights(w: jax.Array, *, gated: bool = False, call: Call) -> QuantizedWeights:
    """Quantises [..., K, N]."""
    # Halves of whole blocks need no special care, so their N can be split among devices.
    has_gap = gated and w.shape[-1] % (2 * BLOCK) != 0
    layouts = {"forward": True, "transposed": False}
    values, scales = _weights_p(_Weights((w,)), gated=has_gap, call=call, **layouts)
    return QuantizedWeights(values, scales, w.shape[-2], gated)


def quantize_in_both_layouts(
    parts: Sequence[jax.Array], *, gated: bool, call: Call
) -> tuple[tuple[QuantizedWeights, ...], Transposed]:
    """`quantize_weights` of each part, and all of them transposed, from one pass over them."""
    layouts = {"forward": True, "transposed": True}
    *forward, values, scales = _weights_p(_Weights(tuple(parts)), gated=gated, call=call, **layouts)
    pairs = zip(forward[::2], forward[1::2], strict=True)
    k = parts[0].shape[-2]
    return tuple(QuantizedWeights(*pair, k, gated) for pair in pairs), Transposed(values, scales)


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


# The results are each part's values and scales if `forward`, then a `Transposed` if `transposed`.


def _weights_results(
    operands: _Weights, *, gated: bool, forward: bool, transposed: bool, call: Call
) -> Types:
    (*leading, k, n), count = operands.parts[0].shape, len(operands.parts)
    own = [
        jax.ShapeDtypeStruct((*leading, n, k + -k % ALIGNMENT), E4M3),
        jax.ShapeDtypeStruct((*leading, num_blocks(n, gated), num_blocks(k)), np.float32),
    ]
    parts, size = (2, n // 2) if gated else (count, n)
    padded = size + -size % Transposed.multiple(parts)
    joint = [
        jax.ShapeDtypeStruct((*leading, k, parts, padded), E4M3),
        jax.ShapeDtypeStruct((*leading, num_blocks(k), parts, num_blocks(size)), np.float32),
    ]
    return own * count * forward + joint * transposed


def _run_weights(
    choice: Choice,
    results: Types,
    operands: _Weights,
    *,
    gated: bool,
    forward: bool,
    transposed: bool,
    call: Call,
) -> list[jax.Array]:
    *leading, k, n = (first := operands.parts[0]).shape
    if choice.backend != "v2" or not first.size:
        parts = [_round_weights(w, gated) for w in operands.parts]
        return jax.tree.leaves((parts * forward, Transposed.of(parts) if transposed else None))
    stacks = [w.reshape(-1, k, n) for w in operands.parts]
    # The handler has results for two parts, and then for the transposed layout.
    places = [*range(2 * len(stacks) * forward), *[4, 5] * transposed]
    types = [jax.ShapeDtypeStruct((0,), dtype) for dtype in (E4M3, np.float32) * 3]
    for place, t in zip(places, results, strict=True):
        types[place] = t.update(shape=(len(stacks[0]), *t.shape[len(leading) :]))
    up = native.or_empty(stacks[1] if len(stacks) == 2 else None, first.dtype)
    outputs = native.ffi_call("te_quantize_weights_v2", types)(stacks[0], up, gated=gated)
    return [outputs[place].reshape(t.shape) for place, t in zip(places, results, strict=True)]


def _round_weights(w: jax.Array, gated: bool) -> QuantizedWeights:
    *leading, k, n = w.shape
    nb, kb = num_blocks(n, gated), num_blocks(k)
    w = pad_halves(w.mT, -2) if gated else pad_to(w.mT, BLOCK, -2)
    values, scales = _round(pad_to(w, BLOCK).reshape(*leading, nb, BLOCK, kb, BLOCK), (-3, -1))
    values = values.reshape(*leading, nb * BLOCK, kb * BLOCK)[..., : k + -k % ALIGNMENT]
    values = unpad_halves(values, n, -2) if gated else values[..., :n, :]
    return QuantizedWeights(values, scales, k, gated)


def _partition_weights(
    operands: _Weights, *, gated: bool, forward: bool, transposed: bool, call: Call
) -> Partitioning:
    (*leading, k, n), count = operands.parts[0].shape, len(operands.parts)
    g = string.ascii_lowercase[: len(leading)]
    letters = f"{g}k" if gated or (transposed and n % BLOCK) else f"{g}nk"
    results = [f"{g}nk,{g}NK"] * count * forward + [f"{g}k_n,{g}K_N"] * transposed
    dims = {"parts": ",".join([f"{g}kn"] * count)}
    return partition_blocks(operands, dims, ",".join(results), letters, k)


def _drop_unused_layout(used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    """Spares the stores where remat, or a call with no gradient, has left a layout unread."""
    if not any(used):
        return [False] * len(eqn.invars), None
    if eqn.params["forward"] and eqn.params["transposed"]:
        if not any(used[-2:]):
            eqn = eqn.replace(outvars=eqn.outvars[:-2], params={**eqn.params, "transposed": False})
        elif not any(used[:-2]):
            eqn = eqn.replace(outvars=eqn.outvars[-2:], params={**eqn.params, "forward": False})
    return [True] * len(eqn.invars), eqn


_weights_p = Primitive(
    "te_quantize_weights",
    results=_weights_results,
    select=select_native,
    run=_run_weights,
    partition=_partition_weights,
)
versions.register_dce_rule(_weights_p, _drop_unused_layout)
