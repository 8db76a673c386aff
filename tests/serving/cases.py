"""4-bit weights in NumPy, written apart from the library, and what the serving tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te

VALUES = {
    "mxfp4": np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float64),
    "int4": np.arange(16.0) - 8,
}
each_format = pytest.mark.parametrize("format", VALUES)


def random_blocks(format, *shape, scale_dtype=jnp.bfloat16, seed=0):
    """A checkpoint's values and scales for weights [..., K, N] of about variance 1 / K."""
    *leading, k, n = shape
    rng = np.random.default_rng([seed, *shape])
    values = rng.integers(0, 256, (*leading, n, k // 2), np.uint8)
    scales = rng.uniform(0.05, 0.4, (*leading, n, k // 32)) / max(k, 1) ** 0.5
    if format == "mxfp4":
        return values, (np.round(np.log2(scales)) + 127).astype(np.uint8)
    return values, scales.astype(scale_dtype)


def decoded(format, values, scales):
    """The weights [..., K, N] that a checkpoint's values and scales stand for, in float64."""
    codes = np.stack([values & 15, values >> 4], -1).reshape(
        *values.shape[:-1], 2 * values.shape[-1]
    )
    scales = scales.astype(np.float64)
    scales = 2 ** (scales - 127) if format == "mxfp4" else scales
    return (VALUES[format][codes] * scales.repeat(32, -1)).swapaxes(-1, -2)


def random_weights(format, *shape, **options):
    """`QuantizedWeights` [..., K, N], and what they stand for."""
    blocks = random_blocks(format, *shape, **options)
    return te.QuantizedWeights.from_blocks(*blocks, format=format), decoded(format, *blocks)


def is_quantized(node):
    return isinstance(node, te.QuantizedWeights)


def expanded(tree, dtype):
    """`tree` with plain weights in place of quantised ones."""
    return jax.tree.map(
        lambda node: node.dequantize(dtype) if is_quantized(node) else node,
        tree,
        is_leaf=is_quantized,
    )
