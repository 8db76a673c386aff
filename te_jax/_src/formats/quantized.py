"""Block-scaled FP8 arrays, laid out as cc/base/fp8.h describes."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from te_jax._src.core import checks
from te_jax._src.core.arrays import take
from te_jax._src.core.derivatives import forbid_gradient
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
    """FP8 weights of logical shape [..., K, N], with a float32 scale for each 128 x 128 block.

    Make them with `te_jax.quantize` or `from_blocks`. They are a pytree, and every leaf has the
    leading dimensions, so those can be sliced, stacked, scanned and sharded. The rest of the layout
    is private. Gradients pass through them, but differentiating them is an error.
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
        if values.dtype != E4M3:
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
        values, scales = ungated(as_frozen("QuantizedWeights", self)).to_blocks()
        scales = spread(spread(scales, values.shape[-2], -2), self._k, -1)
        weights = unpad_halves(_widen(values) * scales, self.shape[-1], -2)
        return weights.astype(dtype).mT

    def __repr__(self) -> str:
        shape = list(self.shape) if getattr(self._values, "ndim", 0) >= 2 else self._values
        return f"QuantizedWeights({shape}, gated={self.gated})"


def is_quantized(node: object) -> bool:
    """For `is_leaf`."""
    return isinstance(node, QuantizedWeights)


def as_frozen(name: str, weights: QuantizedWeights) -> QuantizedWeights:
    """A caller's weights, checked, since anyone can replace a pytree's leaves."""
    weights = jax.tree.map(lambda leaf: checks.as_array(name, leaf), weights)
    values, scales = weights._values, weights._scales
    if values.dtype != E4M3 or scales.dtype != jnp.float32:
        raise TypeError(
            f"{name} must hold float8_e4m3fn values and float32 scales; got {values.dtype} and "
            f"{scales.dtype}. When you cast a tree of parameters, leave its QuantizedWeights out, "
            "as te_jax.trainable's mask does."
        )
    if values.ndim < 2 or values.shape[-1] != weights._k + -weights._k % ALIGNMENT:
        raise ValueError(
            f"{name} was quantised with K={weights._k}, which values of shape "
            f"{list(values.shape)} do not fit. Only its leading dimensions can be sliced."
        )
    check_scales(values.shape, scales.shape, weights.gated)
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


def transposed(*parts: QuantizedWeights) -> QuantizedWeights:
    """`ungated` weights with K and N exchanged. Blocks are square, so nothing is rounded anew.

    Two parts are a gate and an up projection, and come out as gated weights of the two would.
    """
    values, scales = zip(*(ungated(part).to_blocks() for part in parts), strict=True)
    multiple = BLOCK if len(parts) > 1 else ALIGNMENT
    joined = jnp.concatenate([pad_to(part.mT, multiple) for part in values], axis=-1)
    k = joined.shape[-1] if len(parts) > 1 else values[0].shape[-2]
    return QuantizedWeights(
        joined, jnp.concatenate([part.mT for part in scales], axis=-1), k, False
    )
