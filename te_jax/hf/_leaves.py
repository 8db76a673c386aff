"""The arrays of a loaded layer, each as a recipe for any slice of itself."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

import te_jax as te
from te_jax._src.formats import four_bit
from te_jax._src.formats.blocks import ALIGNMENT, BLOCK, num_blocks
from te_jax._src.formats.quantized import E4M3
from te_jax.hf._formats import INT4, Weights, as_slice
from te_jax.hf._layout import Parameter, Part

# So few that their copies take little memory, and that turning them round stays in the cache.
_ROWS_AT_ONCE = 128
_EXPAND = 'QuantizedWeights cannot hold that, so expand them by leaving out dtype="stored"'


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An array that has not been read.

    Attributes:
      fill: `(out, ranges)` writes the slice with a range of each dimension into `out`, all zeros.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: Callable[[np.ndarray, Sequence[range]], None]

    @property
    def ndim(self) -> int:
        return len(self.shape)


def stack(*leaves: Leaf) -> Leaf:
    def fill(out: np.ndarray, ranges: Sequence[range]) -> None:
        for part, index in zip(out, ranges[0], strict=True):
            leaves[index].fill(part, ranges[1:])

    return Leaf((len(leaves), *leaves[0].shape), leaves[0].dtype, fill)


def stored_dtype(parameter: Parameter) -> np.dtype:
    """One that holds all of its parts, once any quantised ones are expanded."""
    dtypes = {np.dtype(weights.float_dtype) for weights in parameter.weights}
    is_uniform = len(dtypes) == 1 and parameter.input_scales is None
    return dtypes.pop() if is_uniform else np.dtype(jnp.float32)


def as_floats(parameter: Parameter, dtype: np.dtype) -> Leaf:
    scales = parameter.input_scales

    def read(part: Part, inputs: range) -> np.ndarray:
        values = part.weights.read(part.expert, part.rows, inputs)
        return values if scales is None else values.astype(np.float32) * scales[as_slice(inputs)]

    def fill(parts: Sequence[Part], out: np.ndarray, ranges: Sequence[range]) -> None:
        inputs, outputs = (range(1), *ranges)[-2:]
        _fill_rows(out[:, None] if parameter.is_vector else out.T, parts, outputs, read, inputs)

    return _each_matrix(parameter, parameter.shape[parameter.is_routed :], dtype, fill)


def stays_in_fp8(parameter: Parameter) -> bool:
    """Whether `QuantizedWeights` can hold it. They have no scale for each row."""
    kinds = {weights.is_fp8 for weights in parameter.weights}
    if len(kinds) > 1:
        raise NotImplementedError("Some of this layer's experts are stored in FP8 and some are not")
    return kinds == {True} and all(weights.block[0] > 1 for weights in parameter.weights)


def as_fp8(parameter: Parameter) -> te.QuantizedWeights:
    *_, inputs, outputs = parameter.shape
    first, *others = parameter.matrices[0]
    # The blocks of one stored matrix run on from its gate half into its up half.
    runs_on = others and others[0].weights is first.weights and first.rows.step == 1
    if runs_on and len(first.rows) % BLOCK:
        whole = [[parts[0]._replace(rows=range(outputs))] for parts in parameter.matrices]
        parameter, others = dataclasses.replace(parameter, matrices=whole), []
    gated = bool(others)

    def read(part: Part, columns: range) -> np.ndarray:
        return part.weights.values.of_expert(part.expert)[as_slice(part.rows), as_slice(columns)]

    def fill_values(parts: Sequence[Part], out: np.ndarray, ranges: Sequence[range]) -> None:
        columns = range(inputs)[as_slice(ranges[1])]  # The rest is padding.
        _fill_rows(out[:, : len(columns)], parts, ranges[0], read, columns)

    def fill_scales(parts: Sequence[Part], out: np.ndarray, ranges: Sequence[range]) -> None:
        scales = np.concatenate([_block_scales(*part) for part in parts])
        out[...] = scales[tuple(map(as_slice, ranges))]

    padded, blocks = inputs + -inputs % ALIGNMENT, (num_blocks(outputs, gated), num_blocks(inputs))
    leaves: list[Any] = [
        _each_matrix(parameter, (outputs, padded), E4M3, fill_values),
        _each_matrix(parameter, blocks, jnp.float32, fill_scales),
    ]
    return te.QuantizedWeights(leaves[0], leaves[1], inputs, gated)


def is_four_bit(parameter: Parameter) -> bool:
    return any(weights.codes for weights in parameter.weights)


def as_four_bit(parameter: Parameter) -> te.QuantizedWeights:
    *_, inputs, outputs = parameter.shape
    format, scale_dtype = _four_bit_format(parameter)
    group_bytes = four_bit.GROUP // 2

    def read_bytes(part: Part, groups: range) -> np.ndarray:
        stored = part.weights.values.of_expert(part.expert)[as_slice(part.rows)]
        return stored[:, groups.start * group_bytes : groups.stop * group_bytes]

    def read_words(part: Part, groups: range) -> np.ndarray:
        words = four_bit.from_bytes(read_bytes(part, groups))
        return words.reshape(len(groups), len(part.rows), four_bit.WORDS).swapaxes(0, 1)

    def fill_values(parts: Sequence[Part], out: np.ndarray, ranges: Sequence[range]) -> None:
        groups, words = ranges
        rows = range(words.start // four_bit.WORDS, words.stop // four_bit.WORDS)
        by_row = out.reshape(len(groups), len(rows), four_bit.WORDS).swapaxes(0, 1)
        _fill_rows(by_row, parts, rows, read_words, groups)

    def read_scales(part: Part, groups: range) -> np.ndarray:
        """A wider group's scale is repeated."""
        weights, expert, rows = part
        assert weights.scales
        stored = weights.scales.of_expert(expert)[as_slice(rows)]
        stored = stored[:, np.asarray(groups) * four_bit.GROUP // weights.block[1]]
        if format == "mxfp4":
            return stored.view(np.uint8)
        if not np.array_equal(narrow := stored.astype(scale_dtype), stored, equal_nan=True):
            raise NotImplementedError(f"{weights.name} has scales of over 16 bits. {_EXPAND}")
        return narrow

    def fill_scales(parts: Sequence[Part], out: np.ndarray, ranges: Sequence[range]) -> None:
        _fill_rows(out.T, parts, ranges[1], read_scales, ranges[0])

    groups = inputs // four_bit.GROUP
    leaves: list[Any] = [
        _each_matrix(parameter, (groups, four_bit.WORDS * outputs), np.uint32, fill_values),
        _each_matrix(parameter, (groups, outputs), scale_dtype, fill_scales),
    ]
    return te.QuantizedWeights(leaves[0], leaves[1], inputs, len(parameter.matrices[0]) > 1, format)


def _four_bit_format(parameter: Parameter) -> tuple[str, Any]:
    """Its name, and the dtype of its scales."""
    first = parameter.weights[0]
    for weights in parameter.weights:
        if (weights.codes, weights.float_dtype) != (first.codes, first.float_dtype):
            raise NotImplementedError(f"{weights.name} is not stored as {first.name} is. {_EXPAND}")
        if weights.block[1] % four_bit.GROUP:
            raise NotImplementedError(
                f"{weights.name} has a scale for each {weights.block[1]} weights, which is not a "
                f"multiple of {four_bit.GROUP}. {_EXPAND}"
            )
    return ("int4", first.float_dtype) if first.codes == INT4 else ("mxfp4", np.uint8)


def _block_scales(weights: Weights, expert: int, rows: range) -> np.ndarray:
    """The scales of blocks that start at the first of `rows`."""
    assert weights.scales
    stored = weights.scales.of_expert(expert).astype(np.float32)
    by_row = stored[np.asarray(rows) // weights.block[0]]
    scales = by_row[::BLOCK]
    if not np.array_equal(scales.repeat(BLOCK, axis=0)[: len(rows)], by_row, equal_nan=True):
        raise NotImplementedError(
            "This checkpoint fuses gate and up into one FP8 tensor whose blocks straddle the two, "
            f"since {BLOCK} does not divide the experts' width of {len(rows)}. Parting them would "
            "round the weights again, so use separate_gate=False, or dequantize them with dtype="
        )
    return np.broadcast_to(scales, (len(scales), num_blocks(weights.shape[1])))


def _each_matrix(
    parameter: Parameter, shape: tuple[int, ...], dtype: Any, fill: Callable[..., None]
) -> Leaf:
    leaves = [
        Leaf(shape, np.dtype(dtype), functools.partial(fill, parts)) for parts in parameter.matrices
    ]
    return stack(*leaves) if parameter.is_routed else leaves[0]


def _fill_rows(
    out: np.ndarray,
    parts: Sequence[Part],
    rows: range,
    read: Callable[[Part, range], np.ndarray],
    columns: range,
) -> None:
    """Fills `out` with `rows` of the parts, which follow one another."""
    start, bits = 0, f"u{out.itemsize}"  # NumPy copies its own dtypes much faster than bfloat16.
    for part in parts:
        low, high = max(rows.start, start), min(rows.stop, start + len(part.rows))
        for first in range(low, high, _ROWS_AT_ONCE):
            last = min(first + _ROWS_AT_ONCE, high)
            piece = part._replace(rows=part.rows[first - start : last - start])
            values = read(piece, columns).astype(out.dtype, copy=False)
            out.view(bits)[first - rows.start : last - rows.start] = values.view(bits)
        start += len(part.rows)
