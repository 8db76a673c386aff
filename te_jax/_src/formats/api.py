"""`quantize`: rounds weights once, for serving."""

from jax.typing import ArrayLike

from te_jax._src.core import checks
from te_jax._src.core.call import Call
from te_jax._src.core.derivatives import forbid_gradient
from te_jax._src.formats import four_bit
from te_jax._src.formats.quantized import QuantizedWeights, check_format, check_halves
from te_jax._src.formats.recipes import FP8, check_dtype


def quantize(w: ArrayLike, *, format: str = "fp8", gated: bool = False) -> QuantizedWeights:
    """Rounds weights once, for use in place of `rhs`, `wi` or `wo`.

    Args:
      w: [..., K, N] of bfloat16, float16 or float32.
      format: "fp8", or "mxfp4" or "int4", which need K to be a multiple of 32.
      gated: Whether N is a gate half and an up half, as in a gated `wi`. FP8 then scales them
        separately, as in checkpoints. The other formats scale each column separately anyway.
    """
    w = checks.as_array("w", w)
    check_format(format)
    check_dtype(format.upper(), "w", w.dtype)
    if w.ndim < 2:
        raise ValueError(f"w must have shape [..., K, N]; got {list(w.shape)}.")
    gated = checks.as_bool("gated", gated)
    check_halves(w.shape[-1], gated)
    forbid_gradient(
        w,
        "quantize's w is being differentiated, but QuantizedWeights have no gradient. To train in "
        'FP8, pass the weights themselves with quantization="fp8". To keep them as they are, pass '
        "w through jax.lax.stop_gradient.",
    )
    if format == "fp8":
        return FP8.quantize_weights(w, gated=gated, call=Call.here("quantize"))
    four_bit.check_depth(format, w.shape[-2])
    values, scales = four_bit.round_weights(w, format)
    return QuantizedWeights(values, scales, w.shape[-2], gated, format)
