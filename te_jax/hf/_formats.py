"""Decodes one stored weight into ordinary floating-point numbers."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from te_jax.hf._checkpoint import Checkpoint
from te_jax.hf._settings import Settings

_FLOATS = ("BF16", "F16", "F32")
_SUPPORTED = "load_moe reads bf16, fp16, fp32 and MXFP4, so use a release in one of those"

_MXFP4_BLOCK = 32
_E2M1_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E2M1 = np.concatenate([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES])
# The two numbers in each byte, the low nibble's first.
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=-1)


def check_quantization(config_json: Mapping[str, Any]) -> None:
    """Refuses a quantized checkpoint that we cannot read, before its weights are fetched."""
    quantization = Settings(config_json, {}).section("quantization_config")
    method = quantization.get("quant_method", "mxfp4")
    if method != "mxfp4":
        raise NotImplementedError(f"This checkpoint is quantized with {method!r}; {_SUPPORTED}")


def read_floats(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """A tensor that is stored as plain floating-point numbers."""
    if (dtype := checkpoint.stored_dtype(name)) not in _FLOATS:
        raise NotImplementedError(f"{name} is stored as {dtype}; {_SUPPORTED}")
    return checkpoint.read(name, shape)


def is_mxfp4(checkpoint: Checkpoint, name: str) -> bool:
    return any(f"{name}_{part}" in checkpoint.files for part in ("blocks", "scales"))


def read_mxfp4(checkpoint: Checkpoint, name: str, shape: tuple[int, int, int]) -> np.ndarray:
    """Weights [E,out,in] in bfloat16, which holds every MXFP4 number exactly.

    Each run of 32 inputs is 16 bytes of E2M1 pairs, scaled by one E8M0 power of two.
    """
    experts, outputs, inputs = shape
    runs = (experts, outputs, inputs // _MXFP4_BLOCK)
    blocks = checkpoint.read(f"{name}_blocks", (*runs, _MXFP4_BLOCK // 2))
    scales = checkpoint.read(f"{name}_scales", runs).view(jnp.float8_e8m0fnu)
    weights = np.empty(shape, jnp.bfloat16)
    for expert in range(experts):  # One at a time, to keep the float32 copy small.
        numbers = _E2M1_PAIRS[blocks[expert]] * scales[expert, ..., None, None].astype(np.float32)
        weights[expert] = numbers.reshape(outputs, inputs)
    return weights
