"""MXFP4 and INT4: their stored layout, as in cc/base/serving/four_bit.h, and rounding to them.

A matrix [K, N] is cut along K into groups of 32 weights, each with one scale. A group is four
32-bit words, and bits `16 h + 4 j` of word t hold the code of its weight `8 j + 2 t + h`. So a word
is just what one thread gives a tensor core, for the matrix and for its transpose. Users store this
layout, so it must not change.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

GROUP = 32
WORDS = 4  # In a group
# The dtypes that each format's scales may have. MXFP4's are the bits of an e8m0.
SCALE_DTYPES = {"mxfp4": (np.uint8,), "int4": (jnp.bfloat16, np.float16)}

_INT4_OFFSET = 8  # A code is its value plus this.
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # By code. The fourth bit is the sign.
_E8M0_NAN = 255
_MANTISSA_BITS = 23


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """4-bit weights as the products take them. The scales' dtype tells the format."""

    words: Any  # uint32 [..., K / 32, N, 4]
    scales: Any  # [..., K / 32, N]

    @classmethod
    def of(cls, values: jax.Array, scales: jax.Array) -> "Packed":
        """From the stored leaves, of which `values` has each row's words side by side."""
        return cls(values.reshape(*scales.shape, WORDS), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, groups, n = self.scales.shape
        return (*leading, groups * GROUP, n)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def widen(self, dtype: DTypeLike) -> jax.Array:
        """[..., K, N]: each value times its scale, rounded once to `dtype`."""
        words = self.words.mT[..., None, :, None, :]
        codes = (words >> _shifts(words.ndim)) & 15  # [..., K / 32, j, t, h, N]
        if self.scales.dtype == np.uint8:
            # The least scale, 2^-127, is subnormal, and XLA flushes those on a CPU.
            values = _from_e2m1(codes)
            values = jnp.where(self.scales[..., None, None, None, :] == 0, values / 2, values)
            scales = _from_e8m0(jnp.maximum(self.scales, 1))
        else:
            values = codes.astype(jnp.float32) - _INT4_OFFSET
            scales = self.scales.astype(jnp.float32)
        return (values * scales[..., None, None, None, :]).astype(dtype).reshape(self.shape)


def check_depth(format: str, k: int) -> None:
    if k % GROUP:
        raise ValueError(
            f"{format} has a scale for each {GROUP} weights along K, so K must be a multiple of "
            f"{GROUP}; got {k}."
        )


def from_bytes(packed: Any) -> Any:
    """A checkpoint's uint8 [..., N, K / 2] as the stored values. It serves NumPy's arrays too."""
    *leading, n, size = packed.shape
    groups = 2 * size // GROUP
    pairs = packed.reshape(*leading, n, groups, 4, WORDS).astype(np.uint32)
    halves = (pairs & 15) | (pairs >> 4) << 16
    words = functools.reduce(lambda a, b: a | b, (halves[..., j, :] << 4 * j for j in range(4)))
    return words.swapaxes(-3, -2).reshape(*leading, groups, n * WORDS)


def to_bytes(packed: Packed) -> jax.Array:
    """The inverse of `from_bytes`."""
    *leading, k, n = packed.shape
    words = packed.words.swapaxes(-3, -2)
    pairs = [(words >> 4 * j & 15) | (words >> 4 * j + 12 & 0xF0) for j in range(4)]
    return jnp.stack(pairs, axis=-2).astype(jnp.uint8).reshape(*leading, n, k // 2)


@functools.partial(jax.jit, static_argnums=1)
def round_weights(w: jax.Array, format: str) -> tuple[jax.Array, jax.Array]:
    """The stored values [..., K / 32, 4 N] and scales [..., K / 32, N] of w [..., K, N].

    A group with a NaN or an infinity gets a scale of NaN.
    """
    *leading, k, n = w.shape
    groups = w.reshape(*leading, k // GROUP, GROUP, n)
    codes, scales = _to_mxfp4(groups) if format == "mxfp4" else _to_int4(groups)
    codes = codes.reshape(*leading, k // GROUP, 4, WORDS, 2, n)
    words = (codes << _shifts(codes.ndim)).sum((-4, -2), jnp.uint32)
    return words.mT.reshape(*leading, k // GROUP, n * WORDS), scales.squeeze(-2)


def _shifts(ndim: int) -> jax.Array:
    """Where each code lies in its word, along the axes [..., j, t, h, N]."""
    shape = *[1] * (ndim - 4), 4, 1, 2, 1
    j, h = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (ndim - 4, ndim - 2))
    return 4 * j + 16 * h


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _from_e2m1(codes: jax.Array) -> jax.Array:
    magnitude = codes & 7
    normal = (magnitude << _MANTISSA_BITS - 1) + (126 << _MANTISSA_BITS)
    bits = jnp.where(magnitude < 2, magnitude * (126 << _MANTISSA_BITS), normal)
    return _as_float(bits | (codes & 8) << 28)


def _from_e8m0(exponents: jax.Array) -> jax.Array:
    powers = _as_float(exponents.astype(jnp.uint32) << _MANTISSA_BITS)
    return jnp.where(exponents == _E8M0_NAN, np.float32(np.nan), powers)


def _largest_bits(groups: jax.Array) -> jax.Array:
    """Magnitudes order like their bits, with NaN last. XLA's float maximum can drop a NaN."""
    magnitudes = jnp.abs(groups.astype(jnp.float32))
    return lax.bitcast_convert_type(magnitudes, jnp.uint32).max(-2, keepdims=True)


def _to_mxfp4(groups: jax.Array) -> tuple[jax.Array, jax.Array]:
    """OCP's rule: the largest magnitude lands in [4, 8), and ties go to the even code."""
    largest = _largest_bits(groups) >> _MANTISSA_BITS
    is_finite, exponents = largest < _E8M0_NAN, jnp.maximum(largest, 3) - 2
    ratios = groups.astype(jnp.float32) * _as_float((254 - exponents) << _MANTISSA_BITS)
    codes = jnp.signbit(ratios).astype(jnp.uint32) << 3
    for code in range(1, len(_E2M1)):
        midpoint = (_E2M1[code - 1] + _E2M1[code]) / 2
        is_above = jnp.abs(ratios) > midpoint if code % 2 else jnp.abs(ratios) >= midpoint
        codes += is_above.astype(jnp.uint32)
    scales = jnp.where(is_finite, exponents, _E8M0_NAN).astype(jnp.uint8)
    return jnp.where(is_finite, codes, 0), scales


def _to_int4(groups: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The largest magnitude becomes 7, unless another scale holds the whole group exactly."""
    dtype = np.float16 if groups.dtype == np.float16 else jnp.bfloat16
    largest = _as_float(_largest_bits(groups))

    def rounded(scales: jax.Array) -> jax.Array:
        # The barrier keeps XLA from cancelling this conversion against the one back.
        return lax.optimization_barrier(scales.astype(dtype))

    def values_at(scales: jax.Array) -> jax.Array:
        divisor = jnp.where(scales == 0, 1, scales).astype(jnp.float32)
        return jnp.clip(jnp.round(groups.astype(jnp.float32) / divisor), -8, 7)

    def try_scale(step: jax.Array, best: jax.Array) -> jax.Array:
        # The last that fits wins. A negative scale takes a positive weight to the value -8.
        divisor = jnp.where(step == 0, -8, step).astype(jnp.float32)
        scales = rounded(largest / divisor)
        is_exact = values_at(scales) * scales.astype(jnp.float32) == groups.astype(jnp.float32)
        return jnp.where(is_exact.all(-2, keepdims=True), scales, best)

    usual = rounded(jnp.where(jnp.isfinite(largest), largest / 7, np.float32(np.nan)))
    scales = lax.fori_loop(0, 9, try_scale, usual)
    values = jnp.where(jnp.isnan(scales), 0, values_at(scales))
    return (values + _INT4_OFFSET).astype(jnp.uint32), scales
