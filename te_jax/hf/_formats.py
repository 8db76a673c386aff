"""The number formats in which checkpoints store weights, and how each is read and written.

Files are mapped only for as long as one matrix takes, so that they do not count as memory.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from te_jax._src.formats.quantized import E4M3
from te_jax.hf._checkpoint import Tensor

FLOATS = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}
E8M0 = jnp.float8_e8m0fnu
# Where no dtype of safetensors says so, a scale of one byte is a power of two.
SCALES = FLOATS | {"F8_E8M0": E8M0, "U8": E8M0}

_E2M1_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
# What each of 16 codes stands for. Two share a byte, with the first in its low half.
E2M1 = (*_E2M1_MAGNITUDES, *-_E2M1_MAGNITUDES)
INT4 = tuple(range(-8, 8))
_FP8_MAX = float(jnp.finfo(E4M3).max)


class Array(NamedTuple):
    """A tensor's bytes, seen as [experts, outputs, inputs]."""

    tensor: Tensor
    dtype: Any
    shape: tuple[int, int, int]
    input_first: bool = False  # Whether the file has the last two dimensions the other way round.

    def of_expert(self, expert: int, mode: Any = "r") -> np.ndarray:
        """A view of the file. An array for one expert serves them all."""
        count, *shape = self.shape
        size = math.prod(shape) * np.dtype(self.dtype).itemsize
        offset = self.tensor.offset + size * (expert if count > 1 else 0)
        data = np.asarray(np.memmap(self.tensor.path, np.uint8, mode, offset, size))
        values = data.view(self.dtype)
        return values.reshape(shape[::-1]).T if self.input_first else values.reshape(shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """One tensor of matrices, with any scales.

    Attributes:
      name: As the checkpoint has it.
      values: The numbers, or bytes that each hold two of `codes`.
      scales: One for each block. A weight is its value times its block's scale.
      block: A block's outputs and inputs.
      codes: What the halves of a byte stand for.
    """

    name: str
    values: Array
    scales: Array | None = None
    block: tuple[int, int] = (1, 1)
    codes: tuple[float, ...] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """One matrix's outputs and inputs."""
        _, outputs, inputs = self.values.shape
        return outputs, inputs * (2 if self.codes else 1)

    @property
    def is_fp8(self) -> bool:
        return bool(self.values.dtype == E4M3)

    @property
    def float_dtype(self) -> Any:
        """Its own, or the 16-bit one that quantised weights are expanded to."""
        if self.scales is None:
            return self.values.dtype
        return jnp.float16 if self.scales.dtype == jnp.float16 else jnp.bfloat16

    def read(self, expert: int, rows: range, columns: range) -> np.ndarray:
        """Part of one matrix, in float32 if it is quantised. `columns` are consecutive."""
        stored = self.values.of_expert(expert)[as_slice(rows)]
        if self.codes is None:
            values = stored[:, as_slice(columns)]
        else:
            values = self._unpacked(stored[:, columns.start // 2 : -(-columns.stop // 2)])
            values = values[:, columns.start % 2 :][:, : len(columns)]
        if self.scales is None:
            return values
        return values.astype(np.float32) * self._spread(
            self.scales.of_expert(expert), rows, columns
        )

    def write(self, expert: int, weights: np.ndarray, requantize: bool) -> None:
        """Replaces one matrix. Quantised ones are rounded anew only with `requantize`."""
        if self.scales is None:
            with np.errstate(over="ignore"):
                values = weights.astype(self.values.dtype)
            if (np.isinf(values) != np.isinf(weights)).any():
                raise ValueError(f"{self.name} is stored as {values.dtype}, which it overflows")
            self.values.of_expert(expert, "r+")[...] = values
            return
        rows, columns = map(range, self.shape)
        if _are_alike(self.read(expert, rows, columns), weights):
            return
        wide = weights.astype(np.float32)
        if not np.isfinite(wide).all():
            raise ValueError(f"{self.name} is quantized, so it cannot hold NaN or infinity")
        is_shared = self.scales.shape[0] < self.values.shape[0]  # Other experts need it as it is.
        old = np.array(self.scales.of_expert(expert))
        for scales in [old] if is_shared else [old, self._fitting_scales(wide)]:
            each = self._spread(scales, rows, columns)
            values, numbers = self._rounded(wide, each)
            if is_held := _are_alike(numbers * each, weights):
                break
        if not is_held and (is_shared or not requantize):
            advice = "Save into a 16-bit release of the model"
            advice += "" if is_shared else ", or pass requantize=True to round them"
            raise ValueError(
                f"{self.name} is quantized, and cannot hold these weights as they are. {advice}"
            )
        self.values.of_expert(expert, "r+")[...] = values
        self.scales.of_expert(expert, "r+")[...] = scales

    def _unpacked(self, packed: np.ndarray) -> np.ndarray:
        codes = np.array(self.codes, np.float32)
        pairs = np.stack([np.tile(codes, 16), np.repeat(codes, 16)], axis=-1)
        return pairs.take(packed, axis=0).reshape(len(packed), -1)

    def _spread(self, scales: np.ndarray, rows: range, columns: range) -> np.ndarray:
        """The scale of each weight in some rows and columns."""
        down, across = (
            np.asarray(r) // size for r, size in zip((rows, columns), self.block, strict=True)
        )
        return scales[down].astype(np.float32).take(across, axis=1)

    def _fitting_scales(self, weights: np.ndarray) -> np.ndarray:
        """Those at which each block's greatest weight is the greatest value, or just under it."""
        assert self.scales
        greatest = np.abs(weights)
        for axis, size in enumerate(self.block):
            greatest = np.maximum.reduceat(greatest, range(0, weights.shape[axis], size), axis)
        smallest = np.float32(jnp.finfo(self.scales.dtype).tiny)
        scales = np.maximum(greatest / np.float32(max(self.codes or [_FP8_MAX])), smallest)
        if self.scales.dtype == E8M0:
            scales = np.exp2(np.ceil(np.log2(scales)))
        if scales.max() > float(jnp.finfo(self.scales.dtype).max):
            raise ValueError(f"The scales of {self.name} overflow {np.dtype(self.scales.dtype)}")
        return scales.astype(self.scales.dtype)

    def _rounded(self, weights: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values to store, and the numbers that they stand for."""
        with np.errstate(over="ignore"):
            ratios = np.divide(weights, scales, out=np.zeros_like(weights), where=scales != 0)
        if self.codes is None:
            values = ratios.clip(-_FP8_MAX, _FP8_MAX).astype(E4M3)
            return values, values.astype(np.float32)
        if self.codes == INT4:
            codes = (np.rint(ratios.clip(-8, 7)) + 8).astype(np.uint8)
        else:
            codes = ratios.clip(-6, 6).astype(jnp.float4_e2m1fn).view(np.uint8)
        packed = codes[:, 0::2] | codes[:, 1::2] << 4
        return packed, self._unpacked(packed)


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _are_alike(stored: np.ndarray, weights: np.ndarray) -> bool:
    """Whether `weights` are the float32 `stored`, up to their dtype's rounding and a scale's."""
    with np.errstate(over="ignore"):
        rounded = stored.astype(weights.dtype).astype(np.float32)
    return np.allclose(rounded, weights.astype(np.float32), rtol=2**-21, atol=0, equal_nan=True)
