"""The number formats in which checkpoints store weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src.formats.blocks import BLOCK, num_blocks
from te_jax._src.formats.quantized import E4M3
from te_jax.hf._block import Block
from te_jax.hf._settings import Settings

FLOATS = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}

_SCALE_DTYPES = FLOATS | {"F8_E8M0": jnp.float8_e8m0fnu}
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

    def halves_to_device(self, dtype: DTypeLike | None, *, gated: bool) -> tuple[Any, ...]:
        """As `to_device`, but the gate's and the up projection's weights apart."""
        values = np.split(self.values, 2, axis=-2)
        if self.scales is None:
            return tuple(Matrix(half).to_device(dtype) for half in values)
        if gated:
            scales = np.split(self.scales, 2, axis=-2)
        elif dtype is None:
            scales = _scales_of_halves(self.scales, values[0].shape[-2])
        else:
            return tuple(jnp.split(self.to_device(dtype), 2, axis=-1))
        return tuple(Matrix(*half).to_device(dtype) for half in zip(values, scales, strict=True))


def _scales_of_halves(scales: np.ndarray, width: int) -> list[np.ndarray]:
    """Each half's scales, where the stored blocks run on from one half into the other."""
    # Each of the up half's own blocks overlaps at most two stored ones, whose scales must agree.
    first_rows = np.arange(width, 2 * width, BLOCK)
    last_rows = np.minimum(first_rows + BLOCK, 2 * width) - 1
    up = scales[..., first_rows // BLOCK, :]
    if not np.array_equal(up, scales[..., last_rows // BLOCK, :], equal_nan=True):
        raise NotImplementedError(
            "This checkpoint fuses gate and up into one FP8 tensor whose blocks straddle the two, "
            f"since {BLOCK} does not divide the experts' width of {width}. Parting them would "
            "round the weights again, so use separate_gate=False, or dequantize them with dtype="
        )
    return [scales[..., : num_blocks(width), :], up]


def read_quantization(config_json: Mapping[str, Any]) -> bool:
    """Whether FP8 scales must be by blocks. Refuses what we cannot read, before it is fetched."""
    quantization = Settings(config_json, {}).section("quantization_config")
    if not quantization:
        return False
    method = str(quantization.get("quant_method")).lower()
    block = quantization.get("weight_block_size")
    if method == "fp8" and block not in (None, [BLOCK, BLOCK]):
        method = f"fp8 with weight_block_size {block}"
    if method == "fp8" and "e5m2" in str(quantization.get("fmt")).lower():
        method = "fp8 in the format e5m2"
    if method not in ("fp8", "mxfp4"):
        raise NotImplementedError(
            f"This checkpoint is quantized with {method}. load_moe reads bf16, fp16, fp32, MXFP4, "
            f"and e4m3 FP8 with a scale for each matrix or each {BLOCK} x {BLOCK} block, "
            "so use a release in one of those"
        )
    return block is not None


def join(how: Callable[[list[Any]], np.ndarray], matrices: Sequence[Matrix]) -> Matrix:
    """Stacks or concatenates matrices, and their scales alike."""
    values, scales = map(list, zip(*matrices, strict=True))
    if len({scale is None for scale in scales}) > 1:
        raise NotImplementedError("Some of this layer's experts are stored in FP8 and some are not")
    return Matrix(how(values), None if scales[0] is None else how(scales))


def read_matrix(
    block: Block, name: str, shape: tuple[int, ...], *, by_blocks: bool, input_first: bool = False
) -> Matrix:
    """The weights `name`, of `shape` [...,out,in], in whichever format they are stored."""
    if f"{name}_blocks" in block or f"{name}_scales" in block:
        return Matrix(_read_mxfp4(block, name, shape))
    *leading, outputs, inputs = shape
    stored_shape = (*leading, inputs, outputs) if input_first else shape
    values = block.read(name, stored_shape, FLOATS | {"F8_E4M3": E4M3})
    values = values.mT if input_first else values
    if values.dtype != E4M3:
        return Matrix(values)

    # te_jax scales activations as they come, so it needs no scale that was calibrated for them.
    module = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    block.skip(f"{module}input_scale", f"{module}activation_scale")
    # Despite their names, both multiply the values.
    scales = block.first_of(f"{name}_scale_inv", f"{name}_scale")
    blocks = (*leading, num_blocks(outputs), num_blocks(inputs))
    if not by_blocks and _is_one_for_each_matrix(block.shape(scales), tuple(leading)):
        stored = block.read(scales, block.shape(scales), _SCALE_DTYPES).astype(np.float32)
        return Matrix(values, np.broadcast_to(stored.reshape(*[-1] * len(leading), 1, 1), blocks))
    if input_first:
        raise NotImplementedError(
            f"{block.full_name(name)} in {block.source} is stored inputs first, "
            "and te_jax reads such FP8 weights only with one scale for each matrix"
        )
    return Matrix(values, block.read(scales, blocks, _SCALE_DTYPES).astype(np.float32))


def _is_one_for_each_matrix(scales: tuple[int, ...], experts: tuple[int, ...]) -> bool:
    """Whether scales of this shape are a single number, or one for each of the fused experts."""
    return math.prod(scales) == 1 or (scales[:1] == experts and math.prod(scales[1:]) == 1)


def _read_mxfp4(block: Block, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Weights [E,out,in] in bfloat16, which holds every MXFP4 number exactly.

    Each run of 32 inputs is 16 bytes of E2M1 pairs, scaled by one E8M0 power of two.
    """
    experts, outputs, inputs = shape
    runs = (experts, outputs, inputs // _MXFP4_BLOCK)
    blocks = block.read(f"{name}_blocks", (*runs, _MXFP4_BLOCK // 2), {"U8": np.uint8})
    scales = block.read(f"{name}_scales", runs, {"U8": jnp.float8_e8m0fnu})
    weights = np.empty(shape, jnp.bfloat16)
    for expert in range(experts):  # One at a time, to keep the float32 copy small.
        numbers = _E2M1_PAIRS[blocks[expert]] * scales[expert, ..., None, None].astype(np.float32)
        weights[expert] = numbers.reshape(outputs, inputs)
    return weights
