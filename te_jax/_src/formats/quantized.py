"""Quantised arrays. cc/base/fp8.h describes FP8's layout, and four_bit.py the others'."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from te_jax._src.core import checks
from te_jax._src.core.arrays import take
from te_jax._src.core.derivatives import forbid_gradient
from te_jax._src.formats import four_bit
from te_jax._src.formats.blocks import (
    ALIGNMENT,
    BLOCK,
    num_blocks,
    pad_halves,
    pad_to,
    spread,
    unpad_halves,
)

E4M3 = jnp.float8_e4m3fn
FORMATS = ("fp8", *four_bit.SCALE_DTYPES)


def check_format(format: object) -> None:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; got {format!r}.")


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


def _widen(values: jax.Array) -> jax.Array:
    # The barrier keeps XLA from cancelling this conversion against the one that rounded.
    return jax.lax.optimization_barrier(values).astype(jnp.float32)


class QuantizedRows(NamedTuple):
    """Activations [M,K] with a scale for each 128 elements of a row."""

    values: jax.Array  # e4m3 [M, K padded with zeros to a multiple of 16]
    scales: jax.Array  # float32 [ceil(K / 128), M]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        """[M, padded K]."""
        scales = spread(self.scales.T, self.values.shape[1], -1)
        return (_widen(self.values) * scales).astype(dtype)

    def dequantize_like(self, like: jax.Array) -> jax.Array:
        """In the dtype and width of `like`."""
        return self.dequantize(like.dtype)[:, : like.shape[1]]

    def take(self, index: jax.Array) -> "QuantizedRows":
        """The rows at `index`, and zeros where that is out of range."""
        return QuantizedRows(take(self.values, index), take(self.scales.T, index).T)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class QuantizedWeights:
    """Weights of logical shape [..., K, N] in the `format` "fp8", "mxfp4" or "int4".

    FP8 has a scale for each 128 x 128 block, and the others one for each 32 weights along K.
    Make them with `te_jax.quantize` or `from_blocks`. They are a pytree, and every leaf has the
    leading dimensions, so those can be sliced, stacked, scanned and sharded. The rest of the layout
    is private. Gradients pass through them, but differentiating them is an error.
    """

    # FP8: e4m3 [..., N, K padded to a multiple of 16], float32 [..., blocks of N, blocks of K]
    # 4 bits: uint32 [..., K / 32, 4 N], and [..., K / 32, N]
    _values: jax.Array
    _scales: jax.Array
    _k: int = dataclasses.field(metadata={"static": True})
    gated: bool = dataclasses.field(metadata={"static": True})
    format: str = dataclasses.field(default="fp8", metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, rows, columns = self._values.shape
        return (*leading, self._k, rows if self.format == "fp8" else columns // four_bit.WORDS)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @classmethod
    def from_blocks(
        cls, values: ArrayLike, scales: ArrayLike, *, gated: bool = False, format: str = "fp8"
    ) -> "QuantizedWeights":
        """Takes a checkpoint's values and scales, bit for bit. A weight is their product.

        Args:
          values: Outputs first, as checkpoints store them. In FP8, float8_e4m3fn [..., N, K].
            Otherwise uint8 [..., N, K/2], with the first of two codes in a byte's low half. An
            INT4 code is its value plus 8.
          scales: In FP8, [..., ceil(N/128), ceil(K/128)]. Otherwise [..., N, K/32]: for MXFP4 of
            float8_e8m0fnu or its bits in uint8, and for INT4 of bfloat16 or float16.
          gated: Whether both are a gate's and an up projection's, concatenated along N.
          format: As in `te_jax.quantize`.
        """
        check_format(format)
        if format != "fp8":
            return _from_four_bit_blocks(values, scales, bool(gated), format)
        values, scales = checks.as_array("values", values), checks.as_float("scales", scales)
        if values.dtype != E4M3:
            raise TypeError(f"values must be float8_e4m3fn; got {values.dtype}.")
        if values.ndim < 2:
            raise ValueError(f"values must have shape [..., N, K]; got {list(values.shape)}.")
        check_scales(values.shape, scales.shape, gated)
        k = values.shape[-1]
        return cls(pad_to(values, ALIGNMENT), scales.astype(jnp.float32), k, bool(gated))

    def to_blocks(self) -> tuple[jax.Array, jax.Array]:
        """The `(values, scales)` that `from_blocks` takes."""
        if self.format != "fp8":
            return four_bit.to_bytes(packed(self)), self._scales.mT
        return self._values[..., : self._k], self._scales

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The weights that these stand for: [..., K, N]."""
        checked = as_frozen("QuantizedWeights", self)
        if self.format != "fp8":
            return _widen_four_bit(packed(checked), np.dtype(dtype))
        values, scales = ungated(checked).to_blocks()
        scales = spread(spread(scales, values.shape[-2], -2), self._k, -1)
        weights = unpad_halves(_widen(values) * scales, self.shape[-1], -2)
        return weights.astype(dtype).mT

    def __repr__(self) -> str:
        shape = list(self.shape) if getattr(self._values, "ndim", 0) >= 2 else self._values
        format = "" if self.format == "fp8" else f", format={self.format!r}"
        return f"QuantizedWeights({shape}, gated={self.gated}{format})"


_widen_four_bit = jax.jit(four_bit.Packed.widen, static_argnums=1)


def _from_four_bit_blocks(
    values: ArrayLike, scales: ArrayLike, gated: bool, format: str
) -> QuantizedWeights:
    values, scales = checks.as_array("values", values), checks.as_array("scales", scales)
    if format == "mxfp4" and scales.dtype == jnp.float8_e8m0fnu:
        scales = jax.lax.bitcast_convert_type(scales, jnp.uint8)
    if values.dtype != jnp.uint8:
        raise TypeError(f"{format} values must be uint8, two to a byte; got {values.dtype}.")
    if scales.dtype not in four_bit.SCALE_DTYPES[format]:
        raise TypeError(f"{format} scales must be {_scale_names(format)}; got {scales.dtype}.")
    if values.ndim < 2:
        raise ValueError(f"values must have shape [..., N, K/2]; got {list(values.shape)}.")
    *leading, n, k = *values.shape[:-1], 2 * values.shape[-1]
    four_bit.check_depth(format, k)
    check_halves(n, gated)
    if list(scales.shape) != (needed := [*leading, n, k // four_bit.GROUP]):
        raise ValueError(
            f"scales must have shape {needed}, one for each {four_bit.GROUP} of the weights that "
            f"values {list(values.shape)} hold; got {list(scales.shape)}."
        )
    return QuantizedWeights(jax.jit(four_bit.from_bytes)(values), scales.mT, k, gated, format)


def _scale_names(format: str) -> str:
    return " or ".join(np.dtype(dtype).name for dtype in four_bit.SCALE_DTYPES[format])


def is_quantized(node: object) -> bool:
    """For `is_leaf`."""
    return isinstance(node, QuantizedWeights)


def is_four_bit(matrices: object) -> bool:
    if isinstance(matrices, QuantizedWeights):
        return matrices.format != "fp8"
    return isinstance(matrices, four_bit.Packed)


def packed(weights: QuantizedWeights) -> four_bit.Packed:
    """4-bit weights as the products take them."""
    return four_bit.Packed.of(weights._values, weights._scales)


def as_frozen(name: str, weights: QuantizedWeights) -> QuantizedWeights:
    """A caller's weights, checked, since anyone can replace a pytree's leaves."""
    weights = jax.tree.map(lambda leaf: checks.as_array(name, leaf), weights)
    values, scales, k, format = weights._values, weights._scales, weights._k, weights.format
    if format == "fp8":
        wanted = "float8_e4m3fn values and float32"
        has_dtypes = values.dtype == E4M3 and scales.dtype == jnp.float32
        fits = values.ndim >= 2 and values.shape[-1] == k + -k % ALIGNMENT
    else:
        wanted = f"uint32 values and {_scale_names(format)}"
        has_dtypes = values.dtype == jnp.uint32 and scales.dtype in four_bit.SCALE_DTYPES[format]
        fits = values.ndim >= 2 and values.shape[-2] * four_bit.GROUP == k
        fits = fits and values.shape[-1] % four_bit.WORDS == 0
    if not has_dtypes:
        raise TypeError(
            f"{name} must hold {wanted} scales; got {values.dtype} and "
            f"{scales.dtype}. When you cast a tree of parameters, leave its QuantizedWeights out, "
            "as te_jax.trainable's mask does."
        )
    if not fits:
        raise ValueError(
            f"{name} was quantised with K={k}, which values of shape "
            f"{list(values.shape)} do not fit. Only its leading dimensions can be sliced."
        )
    if format == "fp8":
        check_scales(values.shape, scales.shape, weights.gated)
    elif list(scales.shape) != (needed := [*values.shape[:-1], weights.shape[-1]]):
        raise ValueError(
            f"{name}'s scales must have shape {needed}, one for each {four_bit.GROUP} of its "
            f"weights {list(weights.shape)}; got {list(scales.shape)}."
        )
    forbid_gradient(
        weights,
        f"{name} is being differentiated, but QuantizedWeights have no gradient. To train them, "
        "load the checkpoint with dtype=, such as load_moe(..., dtype=jnp.float32). To keep them "
        "as they are, leave them out of what is differentiated, or pass them through "
        "jax.lax.stop_gradient.",
    )
    return weights


def ungated(weights: QuantizedWeights) -> QuantizedWeights:
    """The same weights with evenly spaced blocks: gated ones go through `pad_halves` along N."""
    if not weights.gated:
        return weights
    return dataclasses.replace(weights, _values=pad_halves(weights._values, -2), gated=False)


def transposed(weights: QuantizedWeights) -> QuantizedWeights:
    """`ungated` weights with K and N exchanged. Blocks are square, so nothing is rounded anew."""
    values, scales = ungated(weights).to_blocks()
    return QuantizedWeights(pad_to(values.mT, ALIGNMENT), scales.mT, values.shape[-2], False)
