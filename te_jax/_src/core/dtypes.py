"""The floating dtypes, and the precision in which they are computed on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import DotAlgorithmPreset, Precision, PrecisionLike

from te_jax._src.core import versions

FLOATS = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))

# The algorithms that keep no more of an operand than TF32 does.
_WITHIN_TF32 = (
    DotAlgorithmPreset.DEFAULT,
    DotAlgorithmPreset.TF32_TF32_F32,
    DotAlgorithmPreset.BF16_BF16_F32,
    DotAlgorithmPreset.BF16_BF16_BF16,
    DotAlgorithmPreset.F16_F16_F32,
    DotAlgorithmPreset.F16_F16_F16,
)


def wide_dtype(dtype: Any) -> np.dtype:
    """The dtype in which values of `dtype` are computed on."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widen(x: jax.Array) -> jax.Array:
    return x.astype(wide_dtype(x.dtype))


def wants_full_precision(precision: PrecisionLike) -> bool:
    """Whether JAX's own dot would avoid TF32. None defers to `jax.default_matmul_precision`."""
    canonical = versions.canonicalize_precision(precision)
    if isinstance(canonical, tuple):
        return Precision.HIGHEST in canonical
    if canonical == DotAlgorithmPreset.F64_F64_F64:
        raise ValueError("precision F64_F64_F64 is not supported; pass float64 operands instead.")
    return canonical is not None and canonical not in _WITHIN_TF32
