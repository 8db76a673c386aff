"""The one Flax class of TransformerEngine's that an unquantised model needs."""

from te_jax.compat import _missing
from te_jax.compat.flax import module

__all__ = ["module"]

__getattr__ = _missing.getattr_of(__name__)
