"""The base of TransformerEngine's Linen layers, which MaxText derives its dense layers from."""

from typing import Any

import flax.linen as nn

from te_jax.compat import _missing
from te_jax.compat.quantize import QuantizerFactory, QuantizerSet

__all__ = ["TransformerEngineBase"]

__getattr__ = _missing.getattr_of(__name__)


class TransformerEngineBase(nn.Module):
    def generate_quantizer_set(
        self,
        postfix: str = "",
        variable_collection: str | None = None,
        quantization_checkpoint_name: str | None = None,
        fp8_recipe: Any = None,
        n_groups: int | None = None,
    ) -> QuantizerSet:
        """The set that does nothing, and so has no variables. A recipe is refused."""
        return QuantizerFactory.create_set(fp8_recipe=fp8_recipe)
