"""What `explain` says of a call that would be faster if it were written otherwise."""

import dataclasses
from typing import Any

import jax

from te_jax._src.core.call import Call
from te_jax._src.experts.params import named_matrices
from te_jax._src.formats.quantized import is_quantized
from te_jax._src.layer.sharding import Inputs, LayerSpec

# Below these, FP8 makes a training step slower on Hopper. docs/performance.md has the figures.
_FEWEST_ROWS_FOR_FP8 = 1000
_NARROWEST_FOR_FP8 = 384


def _plain_matrices(inputs: Inputs) -> list[jax.Array]:
    return [m for m in named_matrices(inputs.experts).values() if not is_quantized(m)]


def wider_than_x(inputs: Inputs) -> str | None:
    """The dtype of any of the routed experts' matrices that a cast to x's would round."""
    dtypes = (matrix.dtype for matrix in _plain_matrices(inputs))
    return next((d.name for d in dtypes if d.itemsize > inputs.x.dtype.itemsize), None)


def advised(spec: LayerSpec, inputs: Inputs, *, is_prepared: bool) -> LayerSpec:
    """`spec`, with remarks on the call's arguments as the caller gave them."""
    x, is_fp8, remarks = inputs.x, bool(spec.experts.recipe.weights), []
    if inputs.lora is not None:
        cost = "keeps FP8 experts from fusing" if is_fp8 else "adds thin products"
        remarks.append(f"lora {cost}: to serve the experts, call merge_lora first")
    converts = bool(_plain_matrices(inputs)) and not is_prepared
    if converts and is_fp8:
        remedy = "te_jax.prepare does that once for all microbatches, and te_jax.quantize to serve"
        if spec.experts.is_composed:
            remedy = "unfused experts do so even if they are prepared, unless they came quantised"
        remarks.append(f"quantises the weights in every call: {remedy}")
    elif converts and (wider := wider_than_x(inputs)):
        remarks.append(
            f"casts the {wider} weights to {x.dtype} in every call: te_jax.prepare does that "
            f"once for all microbatches, or keep the weights in {x.dtype}"
        )
    width = inputs.experts.wo.shape[1] if converts and is_fp8 else None
    return dataclasses.replace(spec, remarks=tuple(remarks), quantised_width=width)


def remarking(spec: LayerSpec, slots: Any) -> Call:
    """The call, with what `explain` says of the whole layer, whose experts share these `slots`.

    They are known only once a vmap's examples have been merged.
    """
    remarks, rows = spec.placement.remarks + spec.remarks, slots // spec.num_experts
    if (width := spec.quantised_width) is not None:
        slower = "FP8 is then slower than 16 bits with"
        if isinstance(rows, int) and rows < _FEWEST_ROWS_FOR_FP8:
            remarks += (f"{slower} {rows} rows per expert: give a call more tokens",)
        elif width < _NARROWEST_FOR_FP8:
            remarks += (f"{slower} experts of width {width}",)
    return spec.experts.call.remarking(remarks)
