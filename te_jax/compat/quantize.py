"""TransformerEngine's quantizers, of which only the one that does nothing is supported."""

import dataclasses
import enum
from typing import Any

import jax
from jax.typing import DTypeLike

from te_jax._src.core.checks import check_integer
from te_jax.compat import _missing

__all__ = ["QuantizerFactory", "QuantizerSet", "ScalingMode", "noop_quantizer_set"]

__getattr__ = _missing.getattr_of(__name__)


class ScalingMode(enum.Enum):
    NO_SCALING = enum.auto()
    DELAYED_TENSOR_SCALING = enum.auto()
    MXFP8_1D_SCALING = enum.auto()
    CURRENT_TENSOR_SCALING = enum.auto()
    NVFP4_1D_SCALING = enum.auto()
    NVFP4_2D_SCALING = enum.auto()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizerSet:
    """A product's quantizers, each of which must be None."""

    x: Any
    kernel: Any
    dgrad: Any


noop_quantizer_set = QuantizerSet(None, None, None)
_NoQuantizers = QuantizerSet  # Its name in pickles of format 1.


class QuantizerFactory:
    @staticmethod
    def create_set(
        n_quantizer_sets: int = 1,
        scaling_mode: ScalingMode | None = None,
        fwd_dtype: DTypeLike | None = None,
        bwd_dtype: DTypeLike | None = None,
        is_2x2x: bool | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        fp8_recipe: Any = None,
        **kwargs: Any,
    ) -> Any:
        """`noop_quantizer_set`, or a tuple of several. A scaling mode or a recipe is refused."""
        check_integer("n_quantizer_sets", n_quantizer_sets, 1)
        if fp8_recipe is not None or scaling_mode not in (None, ScalingMode.NO_SCALING):
            wanted = scaling_mode if fp8_recipe is None else fp8_recipe
            raise NotImplementedError(f"{wanted} is not supported. {_missing.QUANTIZER_ADVICE}")
        sets = (noop_quantizer_set,) * n_quantizer_sets
        return sets[0] if n_quantizer_sets == 1 else sets


def refuse_quantizers(name: str, quantizer_set: Any) -> None:
    if any(getattr(quantizer_set, role, True) is not None for role in ("x", "kernel", "dgrad")):
        raise NotImplementedError(f"{name} must be noop_quantizer_set. {_missing.QUANTIZER_ADVICE}")
