"""`grouped_gemm` on 4-bit weights is the product with the weights that they stand for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import te_jax as te
from tests.layer.cases import each, normal
from tests.serving.cases import each_format, random_weights
from tests.support import assert_close, run_dirty

gpu, memcheck = pytest.mark.gpu, pytest.mark.memcheck


def expected_product(lhs, matrices, sizes, bias=None, offset=0):
    """The weights are rounded to the rows' dtype, and the rest is in float64."""
    matrices = matrices.astype(lhs.dtype).astype(np.float64)
    bounds = np.cumsum([0, *np.maximum(sizes, 0)]).clip(0, len(lhs))
    out = np.zeros((len(lhs), matrices.shape[2]))
    for g, matrix in enumerate(matrices):
        rows = slice(*bounds[offset + g : offset + g + 2])
        out[rows] = lhs[rows].astype(np.float64) @ matrix
        out[rows] += 0 if bias is None else bias[g].astype(np.float64)
    return out


def check(format, sizes, m, k, n, dtype="bfloat16", out=None, offset=0, **options):
    """Both orientations: the product with a bias, and its input gradient."""
    sizes, out = np.int32(sizes), out or dtype
    rhs, matrices = random_weights(format, len(sizes) - 2 * offset, k, n, **options)
    lhs, dy = normal(m, k, dtype=dtype), normal(m, n, dtype=dtype, seed=1)
    bias = normal(len(matrices), n, dtype=out)
    bounds = np.cumsum([0, *np.maximum(sizes, 0)])
    for rows in lhs, dy:
        rows[: bounds[offset]] = rows[bounds[len(sizes) - offset] :] = np.nan

    @jax.jit
    def run(lhs, dy, rhs, sizes, bias):
        y, pull_back = jax.vjp(
            lambda lhs: te.grouped_gemm(lhs, rhs, sizes, None, out, offset or None, bias=bias), lhs
        )
        return y, pull_back(dy.astype(out))[0]

    y, dx = run_dirty(run, lhs, dy, rhs, sizes, bias)
    for actual, expected in [
        (y, expected_product(lhs, matrices, sizes, bias, offset)),
        (dx, expected_product(dy, matrices.mT, sizes, None, offset)),
    ]:
        is_tf32 = dtype == "float32" and jax.default_backend() == "gpu"
        assert_close(actual, expected, "tf32" if is_tf32 else None)
        # A norm over everything would miss one bad row.
        errors = np.linalg.norm(np.float64(actual) - expected, axis=1)
        assert (errors <= 0.02 * np.linalg.norm(expected, axis=1)).all()


@each_format
@pytest.mark.filterwarnings("ignore:te_jax.*falls back")
def test_every_backend(format, gemm_backend):
    check(format, [3, 0, 20, 1, 7, 0, 2, 11, 4, 1, 5], 60, 96, 48, offset=1)


@each(
    any_n=("int4", [5, 9], 16, 32, 7),
    one_group=("mxfp4", [600], 600, 64, 530),
    float16=("mxfp4", [5, -2, 30], 20, 64, 16, "float16"),
    float32=("int4", [5, 9], 14, 64, 16, "float32"),
    wide_result=("int4", [5, 9], 14, 64, 16, "bfloat16", "float32"),
    no_rows=("mxfp4", [0, 0], 0, 32, 16),
)
def test_sizes_and_dtypes(case):
    check(*case)


@gpu
@memcheck
@each_format
@pytest.mark.parametrize("out", [None, "float32"])
@each(
    few_rows=([1, 0, 16, 17, 3, 8, 0, 2], 50, 352, 208),
    medium=([1, 9, 17, 25, 33, 41, 48, 49, 0], 230, 352, 208),
    high=([1, 9, 17, 25, 33, 41, 49, 57, 65, 73, 80, 81], 540, 352, 208),
    every_height=([1, 17, 33, 49, 65, 81, 97, 128, 129, 0, 300], 1000, 224, 400),
    long=([200, 70], 270, 2080, 1040),
    many_high_tiles=([40, 80] * 30, 3600, 96, 1552),
    many_tall_tiles=([700] * 9, 6300, 64, 1552),
)
def test_the_hopper_kernel(format, case, out):
    check(format, *case, out=out)


@gpu
@each_format
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scale_dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("sizes", [[9, 2, 3, 0, 9], [9, 100, 140, 0, 9]], ids=["few", "many"])
def test_the_hopper_kernel_widens_to_either_dtype(format, dtype, scale_dtype, sizes):
    check(format, sizes, sum(sizes), 160, 144, dtype, offset=1, scale_dtype=scale_dtype)


@pytest.mark.parametrize("rows", [2, 32, 64, 128])
@pytest.mark.parametrize("largest", [127, 128, 251])  # Small scales take a shorter way.
def test_every_scale_of_mxfp4_is_exact(rows, largest):
    exponents = np.resize(np.arange(4, largest + 1, dtype=np.uint8), (256, 1))
    values = np.tile(np.arange(16, dtype=np.uint8) * 17, (256, 1))
    rhs = te.QuantizedWeights.from_blocks(values[None], exponents[None], format="mxfp4")
    lhs = np.eye(32, dtype=jnp.bfloat16)[(np.arange(rows) * 13 + 2) % 32]
    dy = np.eye(256, dtype=jnp.bfloat16)[(np.arange(rows) * 124 + 247) % 256]
    y, pull_back = jax.vjp(lambda lhs: te.grouped_gemm(lhs, rhs, np.int32([rows])), lhs)
    matrix = np.asarray(rhs.dequantize()[0])
    np.testing.assert_array_equal(np.float32(y), np.float32(lhs) @ matrix)
    np.testing.assert_array_equal(np.float32(pull_back(dy)[0]), np.float32(dy) @ matrix.T)


def test_the_least_scale_of_mxfp4_is_not_zero():
    sixes, least = np.full((1, 16, 16), 0x77, np.uint8), np.zeros((1, 16, 1), np.uint8)
    rhs = te.QuantizedWeights.from_blocks(sixes, least, format="mxfp4")
    assert (np.asarray(rhs.dequantize()) == np.float32(6 * 2.0**-127)).all()
    y = te.grouped_gemm(jnp.full((1, 32), 2.0**100, jnp.bfloat16), rhs, np.int32([1]))
    assert (np.float32(y) == 32 * 6 * 2.0**-27).all()


def test_vmap_and_forward_mode():
    (rhs, matrices), sizes = random_weights("int4", 2, 32, 8), np.int32([2, 3])
    lhs = normal(3, 5, 32, dtype="bfloat16")
    product = jax.vmap(lambda lhs: te.grouped_gemm(lhs, rhs, sizes))
    expected = np.stack([expected_product(rows, matrices, sizes) for rows in lhs])
    assert_close(jax.jvp(product, [lhs], [lhs]), (expected, expected))
    assert "loop" not in str(te.explain(product, lhs).calls[0].reason.split(";")[-1])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@each("spec", groups=jax.P("x"), k=jax.P(None, "x"), n=jax.P(None, None, "x"))
def test_on_a_mesh(axis_type, spec):
    (rhs, matrices), sizes = random_weights("mxfp4", 4, 64, 16), np.int32([2, 3, 0, 7])
    lhs = normal(12, 64, dtype="bfloat16")
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        operands = jax.device_put((lhs, rhs), (jax.P(None, *spec[1:2]), spec))
        compiled = jax.jit(te.grouped_gemm).lower(*operands, sizes).compile()
        assert_close(compiled(*operands, sizes), expected_product(lhs, matrices, sizes))
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_input_gradient_never_widens_all_the_weights(backend, on_cpu):
    w = jax.ShapeDtypeStruct((64, 256, 256), jnp.bfloat16)
    rhs = jax.eval_shape(functools.partial(te.quantize, format="mxfp4"), w)
    lhs, sizes = jax.ShapeDtypeStruct((64, 256), w.dtype), np.ones(64, np.int32)
    loss = lambda lhs, rhs: te.grouped_gemm(lhs, rhs, sizes).astype(jnp.float32).var()  # noqa: E731
    with te.config.grouped_gemm_backend(backend):
        compiled = jax.jit(jax.grad(loss)).lower(lhs, rhs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * w.size


def test_fp8_does_not_combine():
    rhs, _ = random_weights("int4", 1, 32, 8)
    with pytest.raises(ValueError, match=r"rhs is in int4, .* but quantization is 'fp8'"):
        te.grouped_gemm(normal(2, 32), rhs, [2], quantization="fp8")
