"""FP8 weights in the layout that a backward pass reads, whose reduction runs along their N.

Blocks are square, so both layouts hold the same values and scales.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from te_jax._src.formats.blocks import ALIGNMENT, BLOCK, pad_to
from te_jax._src.formats.quantized import QuantizedWeights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Transposed:
    """Weights [..., K, N] whose N is one part, or a gate part and an up part.

    The parts have an axis of their own, so that devices can split each of them.
    """

    values: jax.Array  # e4m3 [..., K, parts, N / parts padded with zeros to `multiple(parts)`]
    scales: jax.Array  # float32 [..., num_blocks(K), parts, num_blocks(N / parts)]

    @staticmethod
    def multiple(parts: int) -> int:
        """Each of two parts starts a block."""
        return BLOCK if parts > 1 else ALIGNMENT

    @classmethod
    def of(cls, arrays: Sequence[QuantizedWeights]) -> "Transposed":
        """From one array, which may be gated, or from a gate's and an up projection's."""
        values, scales = zip(*(array.to_blocks() for array in arrays), strict=True)
        if arrays[0].gated:
            values, scales = (tuple(jnp.split(each[0], 2, -2)) for each in (values, scales))
        multiple = cls.multiple(len(values))
        return cls(
            jnp.stack([pad_to(part.mT, multiple) for part in values], -2),
            jnp.stack([part.mT for part in scales], -2),
        )

    @property
    def k(self) -> int:
        return self.values.shape[-3]

    @property
    def parts(self) -> int:
        return self.values.shape[-2]

    def as_weights(self) -> QuantizedWeights:
        """[..., N with its padding, K], for a product."""
        values, scales = (
            a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1]) for a in (self.values, self.scales)
        )
        return QuantizedWeights(values, scales, values.shape[-1], False)

    def undone(self, n: int, arrays: int) -> tuple[QuantizedWeights, ...]:
        """The inverse of `of`, which was given that many `arrays` with `n` columns between them."""
        values = [
            pad_to(a.mT, ALIGNMENT)
            for a in jnp.unstack(self.values[..., : n // self.parts], axis=-2)
        ]
        scales = [a.mT for a in jnp.unstack(self.scales, axis=-2)]
        is_gated = arrays < self.parts
        if is_gated:
            values, scales = [jnp.concatenate(values, -2)], [jnp.concatenate(scales, -2)]
        return tuple(
            QuantizedWeights(*pair, self.k, is_gated) for pair in zip(values, scales, strict=True)
        )
