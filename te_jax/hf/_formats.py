"""The number formats in which checkpoints store weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src.base.quantized import BLOCK, FP8, num_blocks
from te_jax.hf._checkpoint import Checkpoint
from te_jax.hf._settings import Settings

FLOATS = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}

_MXFP4_BLOCK = 32
_E2M1_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E2M1 = np.concatenate([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES])
# The two numbers in each byte, the low nibble's first.
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=-1)


class Matrix(NamedTuple):
    """Weights on the host, outputs first."""

    values: np.ndarray  # [...,out,in]
    scales: np.ndarray | None = None  # of FP8 values: float32, one for each block

    def to_device(self, dtype: DTypeLike | None, *, gated: bool = False) -> Any:
        """Weights [...,in,out]. FP8 ones stay quantized unless `dtype` is given."""
        if self.scales is None:
            return jax.device_put(self.values.mT).astype(dtype or self.values.dtype)
        weights = te.QuantizedWeights.from_blocks(self.values, self.scales, gated=gated)
        return weights if dtype is None else weights.dequantize(dtype)


def check_quantization(config_json: Mapping[str, Any]) -> None:
    """Refuses a quantized checkpoint that we cannot read, before its weights are fetched."""
    quantization = Settings(config_json, {}).section("quantization_config")
    if not quantization:
        return
    method = str(quantization.get("quant_method")).lower()
    block = quantization.get("weight_block_size", [BLOCK, BLOCK])
    if method == "fp8" and block != [BLOCK, BLOCK]:
        method = f"fp8 with weight_block_size {block}"
    if method not in ("fp8", "mxfp4"):
        raise NotImplementedError(
            f"This checkpoint is quantized with {method}. load_moe reads bf16, fp16, fp32, MXFP4 "
            f"and FP8 in {BLOCK} x {BLOCK} blocks, so use a release in one of those"
        )


def join(how: Callable[[list[Any]], np.ndarray], matrices: Sequence[Matrix]) -> Matrix:
    """Stacks or concatenates matrices, and their scales alike."""
    values, scales = map(list, zip(*matrices, strict=True))
    if len({scale is None for scale in scales}) > 1:
        raise NotImplementedError("Some of this layer's experts are stored in FP8 and some are not")
    return Matrix(how(values), None if scales[0] is None else how(scales))


def read_matrix(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], *, input_first: bool = False
) -> Matrix:
    """The weights `name`, of `shape` [...,out,in], in whichever format they are stored."""
    if any(f"{name}_{part}" in checkpoint.files for part in ("blocks", "scales")):
        return Matrix(_read_mxfp4(checkpoint, name, shape))
    *leading, outputs, inputs = shape
    if input_first:
        return Matrix(checkpoint.read(name, (*leading, inputs, outputs), FLOATS).mT)
    values = checkpoint.read(name, shape, FLOATS | {"F8_E4M3": FP8})
    if values.dtype != FP8:
        return Matrix(values)
    blocks = (*leading, num_blocks(outputs), num_blocks(inputs))
    scales = checkpoint.read(f"{name}_scale_inv", blocks, FLOATS | {"F8_E8M0": jnp.float8_e8m0fnu})
    return Matrix(values, scales.astype(np.float32))


def _read_mxfp4(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Weights [E,out,in] in bfloat16, which holds every MXFP4 number exactly.

    Each run of 32 inputs is 16 bytes of E2M1 pairs, scaled by one E8M0 power of two.
    """
    experts, outputs, inputs = shape
    runs = (experts, outputs, inputs // _MXFP4_BLOCK)
    blocks = checkpoint.read(f"{name}_blocks", (*runs, _MXFP4_BLOCK // 2), {"U8": np.uint8})
    scales = checkpoint.read(f"{name}_scales", runs, {"U8": jnp.float8_e8m0fnu})
    weights = np.empty(shape, jnp.bfloat16)
    for expert in range(experts):  # One at a time, to keep the float32 copy small.
        numbers = _E2M1_PAIRS[blocks[expert]] * scales[expert, ..., None, None].astype(np.float32)
        weights[expert] = numbers.reshape(outputs, inputs)
    return weights
