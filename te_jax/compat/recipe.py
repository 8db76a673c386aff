"""`transformer_engine.common.recipe`. Programs name these classes even when they use none."""

from typing import Any

from te_jax.compat import _missing

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
]

__getattr__ = _missing.getattr_of(__name__)


class Recipe:
    """Making one is an error."""

    def __init__(self, *_: Any, **__: Any) -> None:
        name = type(self).__name__
        raise NotImplementedError(f"{name} is not supported. {_missing.QUANTIZER_ADVICE}")


class DelayedScaling(Recipe): ...


class Float8BlockScaling(Recipe): ...


class Float8CurrentScaling(Recipe): ...


class MXFP8BlockScaling(Recipe): ...


class NVFP4BlockScaling(Recipe): ...
