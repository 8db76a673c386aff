"""The FP8 quantisers against NumPy, bit for bit."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from te_jax._src.core.call import Call
from te_jax._src.formats import fp8
from te_jax._src.formats.quantized import QuantizedRows
from te_jax._src.permute.plan import Plan
from tests.support import run_dirty

pytestmark = [
    pytest.mark.memcheck,
    pytest.mark.usefixtures("gemm_backend"),
    pytest.mark.parametrize(
        "gemm_backend", ["cpu", pytest.param("v2", marks=pytest.mark.gpu)], indirect=True
    ),
]


def draw(shape, dtype):
    """Magnitudes that span many binades, with a row of zeros, a NaN and an infinity."""
    rng = np.random.default_rng(0)
    array = (rng.normal(size=shape) * 2.0 ** rng.integers(-12, 8, shape)).astype(dtype)
    rows = array.reshape(-1, shape[-1])
    rows[1], rows[2, 0], rows[-1, -1] = 0, np.nan, -np.inf
    return array


def quantized(array, height):
    """Values and scales for blocks of `height` x 128 in the last two axes."""
    array = array.astype(np.float32)
    *leading, rows, columns = array.shape
    values = np.empty(array.shape, jnp.float8_e4m3fn)
    scales = np.empty((*leading, -(-rows // height), -(-columns // 128)), np.float32)
    for i, j in itertools.product(*map(range, scales.shape[-2:])):
        block = (..., slice(height * i, height * (i + 1)), slice(128 * j, 128 * (j + 1)))
        largest = np.abs(array[block]).max((-2, -1))
        scales[..., i, j] = np.maximum(largest, np.float32(2.0**-100)) * np.float32(1 / 448)
        with np.errstate(invalid="ignore"):
            values[block] = array[block] * (1 / scales[..., i, j, None, None])
    return values, scales


def scattered_plan(tokens):
    """Three slots a token in random rows. Some rows are unused, and some slots out of range."""
    slot_rows = np.random.default_rng(0).permutation(4 * tokens)[: 3 * tokens].astype(np.int32)
    slot_rows[[0, 13, 14, 20]] = -1, 4 * tokens, 2**31 - 1, -(2**31)
    (used,) = np.nonzero((slot_rows >= 0) & (slot_rows < 4 * tokens))
    row_slots = np.full(4 * tokens, -1, np.int32)
    row_slots[slot_rows[used]] = used
    return Plan(np.int32([4 * tokens]), row_slots, slot_rows.reshape(tokens, 3))


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual, np.float32), np.asarray(expected, np.float32))


@pytest.mark.parametrize(
    ("dtype", "k", "gather"),
    [
        ("bfloat16", 1160, True),
        ("float16", 131, True),
        ("float32", 520, False),
        ("float32", 3, False),
    ],
)
def test_rows(dtype, k, gather):
    x = draw((37, k), dtype)
    plan = scattered_plan(37) if gather else None
    function = jax.jit(lambda x, plan: fp8.quantize_rows(x, plan, call=Call.here("moe")))
    actual = jax.device_get(run_dirty(function, x, plan))
    if gather:
        used = plan.row_slots >= 0
        x = x[plan.row_slots[used] // 3]
        actual = QuantizedRows(actual.values[used], actual.scales[:, used])
    values, scales = quantized(x, 1)
    assert_same(actual.scales, scales.T)
    assert_same(np.asarray(actual.values)[:, :k], values)
    padding = np.asarray(actual.values, np.float32)[np.isfinite(scales[:, -1]), k:]
    assert padding.shape[1] == -k % 16
    assert not padding.any()


@pytest.mark.parametrize(
    ("dtype", "shape", "gated"),
    [
        ("bfloat16", (3, 264, 392), False),
        ("bfloat16", (2, 136, 272), True),
        ("float16", (2, 2, 131, 262), True),
        ("float32", (300, 264), False),
        ("float32", (4, 5, 3), False),
    ],
)
def test_weights(dtype, shape, gated):
    w = draw(shape, dtype)
    actual = jax.device_get(run_dirty(jax.jit(lambda w: te.quantize(w, gated=gated)), w))
    parts = [quantized(part.swapaxes(-1, -2), 128) for part in np.split(w, 1 + gated, -1)]
    for got, expected in zip(actual.to_blocks(), zip(*parts, strict=True), strict=True):
        assert_same(got, np.concatenate(expected, -2))
