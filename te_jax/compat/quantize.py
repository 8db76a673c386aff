"""TransformerEngine's quantizers, of which only the one that does nothing is supported."""

import dataclasses
from typing import Any, NoReturn

__all__ = ["noop_quantizer_set"]

_ADVICE = (
    "te_jax.compat has no TransformerEngine quantizers (MXFP8, NVFP4 or per-tensor FP8). Leave "
    "them out to compute in the inputs' dtype, or call te_jax.grouped_gemm or te_jax.moe, which "
    "take `quantization='fp8'`."
)
_UNSUPPORTED = ("QuantizerFactory", "QuantizerSet", "ScalingMode", "autocast", "fp8_autocast")


@dataclasses.dataclass(frozen=True)
class _NoQuantizers:
    x: None = None
    kernel: None = None
    dgrad: None = None


noop_quantizer_set = _NoQuantizers()


def refuse_quantizers(name: str, quantizer_set: Any) -> None:
    if any(getattr(quantizer_set, role, True) is not None for role in ("x", "kernel", "dgrad")):
        raise NotImplementedError(f"{name} must be noop_quantizer_set. {_ADVICE}")


def __getattr__(name: str) -> NoReturn:
    if name in _UNSUPPORTED:
        raise NotImplementedError(f"{name} is not supported. {_ADVICE}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
