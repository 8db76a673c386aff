"""The formats, and the recipes that say which of them each operand of a product takes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from te_jax._src.formats import fp8
from te_jax._src.formats.quantized import QuantizedRows, QuantizedWeights, is_four_bit


def check_dtype(format: str, name: str, dtype: Any) -> None:
    """Raises unless arrays of `dtype` can be rounded to a format, or computed from it."""
    if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise TypeError(
            f"With {format}, {name} must be bfloat16, float16 or float32; got {np.dtype(dtype)}."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Format:
    """One way of storing and rounding a matrix.

    Attributes:
      quantize_weights: `(w [..., K, N], gated=, call=)`.
      quantize_rows: `(x [T, K], plan=None, call=)`, which also sorts the rows if given a plan.
    """

    name: str
    quantize_weights: Callable[..., QuantizedWeights]
    quantize_rows: Callable[..., QuantizedRows]

    def check_dtype(self, name: str, dtype: Any) -> None:
        check_dtype(self.name, name, dtype)

    def __repr__(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The format of each thing that can be rounded, or None where it keeps its dtype.

    Attributes:
      weights: The matrices, in the forward product and the input gradient.
      rows: The other operand of those two products.
      wire: Tokens on their way to another rank.
    """

    weights: Format | None = None
    rows: Format | None = None
    wire: Format | None = None


FP8 = Format("FP8", fp8.quantize_weights, fp8.quantize_rows)

# By the name that `quantization` gives.
RECIPES = {None: Recipe(), "fp8": Recipe(weights=FP8, rows=FP8, wire=FP8)}


def check_quantization(quantization: Any) -> None:
    if not isinstance(quantization, str | None) or quantization not in RECIPES:
        names = " or ".join(f'"{name}"' if name else "None" for name in RECIPES)
        raise ValueError(f"quantization must be {names}; got {quantization!r}.")


def recipe_for(quantization: Any, operands: Mapping[str, Any]) -> Recipe:
    """The recipe that is asked for, by name or by FP8 weights among the named `operands`.

    4-bit weights need none: nothing else is rounded, and each product widens them as it reads them.
    """
    check_quantization(quantization)
    plain = {name: a for name, a in operands.items() if not isinstance(a, QuantizedWeights)}
    formats = {name: a.format for name, a in operands.items() if name not in plain}
    recipe = RECIPES["fp8" if "fp8" in formats.values() else quantization]
    narrow = next((name for name in formats if is_four_bit(operands[name])), None)
    if recipe.weights and narrow:
        cause = next((f"{name} is in FP8" for name in formats if formats[name] == "fp8"), None)
        raise ValueError(
            f"{narrow} is in {formats[narrow]}, which does not combine with FP8, but "
            f"{cause or f'quantization is {quantization!r}'}."
        )
    if format := recipe.weights.name if recipe.weights else narrow and formats[narrow].upper():
        for name, array in plain.items():
            check_dtype(format, name, array.dtype)
    return recipe
