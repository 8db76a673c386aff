"""All that is static about one use of the experts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from te_jax._src.core.call import Call
from te_jax._src.experts.activations import BuiltIn, Own
from te_jax._src.formats.recipes import Recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    activation: BuiltIn | Own
    call: Call
    weight_input: bool = False
    recipe: Recipe = Recipe()  # noqa: RUF009
    full_precision: bool = False
    has_lora: bool = False

    @property
    def is_composed(self) -> bool:
        """Whether the passes are separate steps that JAX differentiates, and so never fused."""
        return isinstance(self.activation, Own) or (self.has_lora and bool(self.recipe.weights))

    @property
    def gemm(self) -> dict[str, Any]:
        """The parameters that every product takes."""
        return {"call": self.call, "full_precision": self.full_precision}

    def backward(self) -> "ExpertsSpec":
        return dataclasses.replace(self, call=self.call.backward())

    def holding(self, arrays: Sequence[jax.Array]) -> "ExpertsSpec":
        """With the arrays of a caller's activation put back. It is then no longer static."""
        if not isinstance(self.activation, Own):
            return self
        return dataclasses.replace(self, activation=self.activation.holding(arrays))
