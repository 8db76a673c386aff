"""Block-scaled FP8 arrays, laid out as cc/base/fp8.h describes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from te_jax._src.base import checks

FP8 = jnp.float8_e4m3fn
BLOCK = 128
ALIGNMENT = 16


def check_quantization(quantization: Any) -> None:
    if not (quantization is None or (isinstance(quantization, str) and quantization == "fp8")):
        raise ValueError(f'quantization must be None or "fp8"; got {quantization!r}.')


def check_quantizable(name: str, dtype: DTypeLike) -> None:
    if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise TypeError(f"With FP8, {name} must be bfloat16, float16 or float32; got {dtype}.")


def check_halves(columns: int, gated: bool) -> None:
    if gated and columns % 2:
        raise ValueError(f"Gated weights must have an even number of columns; got {columns}.")


def check_scales(values: Sequence[int], scales: Sequence[int], gated: bool) -> None:
    """Checks the shape of the scales for values of shape [..., N, K]."""
    *leading, n, k = values
    check_halves(n, gated)
    needed = [*leading, num_blocks(n, gated), num_blocks(k)]
    if list(scales) != needed:
        raise ValueError(
            f"scales must have shape {needed}, one for each {BLOCK} x {BLOCK} block of values "
            f"{list(values)}; got {list(scales)}."
        )


def num_blocks(size: int, gated: bool = False) -> int:
    """How many scales cover `size` elements. A gate half and an up half each start a block."""
    return 2 * num_blocks(size // 2) if gated else -(-size // BLOCK)


def pad_to(array: jax.Array, multiple: int, axis: int = -1) -> jax.Array:
    """Appends zeros along `axis`, up to a multiple of `multiple`."""
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple, 0)
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths) if widths[axis][1] else array


def pad_halves(array: jax.Array, axis: int) -> jax.Array:
    """Pads the two halves of `axis` to whole blocks, after which they need no special care."""
    if array.shape[axis] % (2 * BLOCK) == 0:
        return array
    return jnp.concatenate([pad_to(half, BLOCK, axis) for half in jnp.split(array, 2, axis)], axis)


def unpad_halves(array: jax.Array, size: int, axis: int) -> jax.Array:
    """The inverse of `pad_halves` for an axis that had `size` elements."""
    if array.shape[axis] == size:
        return array
    halves = jnp.split(array, 2, axis)
    return jnp.concatenate([jax.lax.slice_in_dim(h, 0, size // 2, axis=axis) for h in halves], axis)


def _widen(values: jax.Array) -> jax.Array:
    # The barrier keeps XLA from cancelling this conversion against the one that rounded.
    return jax.lax.optimization_barrier(values).astype(jnp.float32)


def _spread(scales: jax.Array, size: int, axis: int) -> jax.Array:
    """One scale for each block -> one for each of `size` elements."""
    axis %= scales.ndim
    before, after = scales.shape[:axis], scales.shape[axis + 1 :]
    blocks = (*before, scales.shape[axis], BLOCK, *after)
    spread = jnp.broadcast_to(jnp.expand_dims(scales, axis + 1), blocks)
    spread = spread.reshape(*before, scales.shape[axis] * BLOCK, *after)
    return jax.lax.slice_in_dim(spread, 0, size, axis=axis)


class QuantizedRows(NamedTuple):
    """Activations [M,K] with a scale for each 128 elements of a row."""

    values: jax.Array  # e4m3 [M, K padded with zeros to a multiple of 16]
    scales: jax.Array  # float32 [ceil(K / 128), M]

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        """[M, padded K]."""
        scales = _spread(self.scales.T, self.values.shape[1], -1)
        return (_widen(self.values) * scales).astype(dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class QuantizedWeights:
    """FP8 weights of logical shape [..., K, N], with a float32 scale for each 128 x 128 block.

    Make them with `te_jax.quantize` or `from_blocks`. They are a pytree, and every leaf has the
    leading dimensions, so those can be sliced, stacked, scanned and sharded. The rest of the layout
    is private. They have no gradient.
    """

    _values: jax.Array  # e4m3 [..., N, K padded with zeros to a multiple of 16]
    _scales: jax.Array  # float32 [..., num_blocks(N, gated), num_blocks(K)]
    _k: int = dataclasses.field(metadata={"static": True})
    gated: bool = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._values.shape[:-2], self._k, self._values.shape[-2])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @classmethod
    def from_blocks(
        cls, values: ArrayLike, scales: ArrayLike, *, gated: bool = False
    ) -> "QuantizedWeights":
        """Takes a checkpoint's `weight` and `weight_scale_inv`, bit for bit.

        Args:
          values: float8_e4m3fn [..., N, K]: outputs first, as checkpoints store them.
          scales: [..., ceil(N/128), ceil(K/128)]. A weight is its value times its block's scale.
          gated: Whether both are a gate's and an up projection's, concatenated along N.
        """
        values, scales = checks.as_array("values", values), checks.as_float("scales", scales)
        if values.dtype != FP8:
            raise TypeError(f"values must be float8_e4m3fn; got {values.dtype}.")
        if values.ndim < 2:
            raise ValueError(f"values must have shape [..., N, K]; got {list(values.shape)}.")
        check_scales(values.shape, scales.shape, gated)
        k = values.shape[-1]
        return cls(pad_to(values, ALIGNMENT), scales.astype(jnp.float32), k, bool(gated))

    def to_blocks(self) -> tuple[jax.Array, jax.Array]:
        """The `(values, scales)` that `from_blocks` takes."""
        return self._values[..., : self._k], self._scales

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The weights that these stand for: [..., K, N]."""
        values, scales = ungated(self).to_blocks()
        scales = _spread(_spread(scales, values.shape[-2], -2), self._k, -1)
        weights = unpad_halves(_widen(values) * scales, self.shape[-1], -2)
        return weights.astype(dtype).mT

    def __repr__(self) -> str:
        shape = list(self.shape) if getattr(self._values, "ndim", 0) >= 2 else self._values
        return f"QuantizedWeights({shape}, gated={self.gated})"


def ungated(weights: QuantizedWeights) -> QuantizedWeights:
    """The same weights with evenly spaced blocks: gated ones go through `pad_halves` along N."""
    # Anyone can replace a pytree's leaves, and every product passes through here.
    check_scales(weights._values.shape, weights._scales.shape, weights.gated)
    if not weights.gated:
        return weights
    return dataclasses.replace(weights, _values=pad_halves(weights._values, -2), gated=False)


def transposed(weights: QuantizedWeights) -> QuantizedWeights:
    """`ungated(weights)` with K and N exchanged. Blocks are square, so nothing is rounded anew."""
    values, scales = ungated(weights).to_blocks()
    return QuantizedWeights(pad_to(values.mT, ALIGNMENT), scales.mT, values.shape[-2], False)
