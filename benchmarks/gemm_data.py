"""The grouped GEMM benchmark's operands, and a check of results that needs no other GEMM."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import te_jax as te
from benchmarks.gemm_cases import FORWARD, INPUT_GRAD, WEIGHT_GRAD, Case
from te_jax._src.core.call import Call
from te_jax._src.formats import fp8

# Rounding to bfloat16 gives about 0.002 in a typical row.
_TOLERANCE = 0.02


class Operands(NamedTuple):
    x: Any  # [M,K]
    w: Any  # [G,K,N]
    dy: Any  # [M,N]
    sizes: Any  # [G]

    @property
    def quantized(self) -> bool:
        """Whether x and w are FP8 values with their scales."""
        return isinstance(self.w, te.QuantizedWeights)


def make_operands(case: Case, key: jax.Array) -> tuple[Operands, Operands]:
    """The grouped product's, and those of a dense one with the same FLOPs, whose w is [K,N].

    Values are standard normal. Zeros would draw less power, and so run faster than real data.
    """
    shapes = [(case.m, case.k), (case.groups, case.k, case.n), (case.m, case.n)]
    x, w, dy = (
        jax.random.normal(key, shape).astype(case.dtype)
        for key, shape in zip(jax.random.split(key, 3), shapes, strict=True)
    )
    sizes, used = jnp.asarray(case.sizes), case.used_rows
    dense = Operands(x[:used], w[0], dy[:used], sizes)
    if case.fp8:
        x, w = fp8.quantize_rows(x, call=Call.here("grouped_gemm")), te.quantize(w)
    return Operands(x, w, dy, sizes), dense


def is_right(product: str, operands: Operands, result: jax.Array) -> jax.Array:
    """Freivalds' check: `result` times a vector of signs, against the factors applied in turn.

    It covers every element of every group. Rows of no group are ignored, since most libraries
    leave them unwritten.
    """
    x, w, dy, _ = operands
    if operands.quantized:
        x, w = x.dequantize(jnp.float32)[:, : w.shape[1]], w.dequantize(jnp.float32)
    x, w, dy, result = (array.astype(jnp.float32) for array in (x, w, dy, result))
    signs = jax.random.rademacher(jax.random.key(1), result.shape[-1:], jnp.float32)
    group = (jnp.arange(len(x))[:, None] >= jnp.cumsum(operands.sizes)).sum(-1)

    # Sums of products, because a float32 matmul may run in TF32.
    if product == FORWARD:
        expected = (x * (w * signs).sum(2)[group]).sum(1)
    elif product == INPUT_GRAD:
        expected = (dy * (w * signs[:, None]).sum(1)[group]).sum(1)
    else:
        expected = jax.ops.segment_sum(x * (dy * signs).sum(1, keepdims=True), group, len(w))

    error = jnp.abs((result * signs).sum(-1) - expected)
    right = error - _TOLERANCE * jnp.linalg.norm(result, axis=-1) <= 0
    return right.all() if product == WEIGHT_GRAD else (right | (group == len(w))).all()
