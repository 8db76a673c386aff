"""The FP8 grouped GEMM on every backend, against float64 products of operands rounded in NumPy."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.gemm.cases import Case, assert_exact, each, uneven, value_and_grads
from tests.support import assert_close, lower_for, relative_error
from tests.support.cuda_graph import compile_for_graphs, launches

E4M3 = jnp.float8_e4m3fn
FP8 = functools.partial(Case, quantization="fp8")
FOUR_GROUPS = functools.partial(FP8, 300, 200, 136, bias=True)
# Of the error against the same quantised maths, and against the unquantised product.
SAME_MATHS, UNQUANTIZED = 5e-3, 5e-2

# For what does not depend on which backend emulates.
emulated_and_real = pytest.mark.parametrize(
    "gemm_backend", ["cpu", pytest.param("v2", marks=pytest.mark.gpu)], indirect=True
)


def rounded(array, square=False):
    """What `array` stands for once each block of 1 x 128, or 128 x 128, is quantised."""
    array = np.asarray(array, np.float32)
    result = np.empty(array.shape)
    bands = [slice(i, i + 128) for i in range(0, array.shape[-2], 128)] if square else [slice(None)]
    for band, j in itertools.product(bands, range(0, array.shape[-1], 128)):
        block = (..., band, slice(j, j + 128))
        largest = np.abs(array[block]).max((-2, -1) if square else -1, keepdims=True)
        scale = np.maximum(largest, np.float32(2.0**-100)) * np.float32(1 / 448)
        result[block] = (array[block] * (1 / scale)).astype(E4M3).astype(np.float64) * scale
    return result


def fp8_answers(case, x, w, b, dy):
    """The product and the input gradient see rounded operands, and the other gradients do not."""
    quantized = case.answers(rounded(x), rounded(w, square=True), b, rounded(dy))
    return case.answers(x, w, b, dy) | {name: quantized[name] for name in ("y", "dx")}


def check(case):
    operands = case.operands(integers=False)
    actual, expected = case.run(*operands), fp8_answers(case, *operands)
    assert actual["y"].dtype == (case.out_dtype or case.dtype)
    assert_close(actual, expected, tolerance=SAME_MATHS)
    for name in ("y", "dx", "dw"):
        assert not actual[name][expected[name] == 0].any(), name
    return operands, actual


@pytest.mark.memcheck
@each(
    uneven=FOUR_GROUPS((1, 130, 0, 129)),
    all_empty=FOUR_GROUPS((0, 0, 0, 0)),
    hostile=FOUR_GROUPS((3, -50, 2**31 - 1, 2**31 - 1)),
    offset=FOUR_GROUPS((9, 131, 0, 140, 11), groups=2, offset=1, dtype="float16"),
    transposed=FP8(70, 264, 136, (1, 0, 60), "float32", transpose_rhs=True),
    odd=FP8(17, 131, 43, (1, 3, 0, 13), out_dtype="float32", bias=True),
)
def test_the_contract(case, gemm_backend):
    check(case)


@pytest.mark.parametrize("m", [1, 8, 16, 32])
@emulated_and_real
def test_few_rows_need_no_padding(m, gemm_backend):
    check(FP8(m, 128, 128, (m // 2, m - m // 2)))


@pytest.mark.usefixtures("on_cpu")
@each(no_rows=FP8(0, 8, 16, (0, 3)), no_k=FP8(5, 0, 16, (1, 3), bias=True), no_n=FP8(5, 8, 0, (5,)))
def test_empty_shapes(case):
    check(case)


@pytest.mark.gpu
@each(
    many_tiles=FP8(9000, 400, 1416, uneven(8900, 24), bias=True),
    short_and_unused=FP8(30000, 256, 520, uneven(20000, 150)),
    deep=FP8(700, 4096, 264, (3, 0, 650), "float16"),
    decode=FP8(64, 1024, 768, uneven(64, 16)),
)
def test_model_sized_problems(case):
    check(case)


@pytest.mark.gpu
def test_tiles_of_one_step():
    case = FP8(30000, 128, 520, uneven(20000, 150), out_dtype="float32")
    operands = case.operands(integers=False)
    actual, expected = case.run(*operands), fp8_answers(case, *operands)
    assert actual["y"].dtype == case.out_dtype
    assert_close(actual, expected, tolerance=SAME_MATHS)
    # Whole rows, unlike `check`: one of these ten million short sums cancels exactly by chance.
    for name in ("y", "dx", "dw"):
        assert not actual[name][~expected[name].any(-1)].any(), name


def test_the_error_on_normal_data_is_a_few_percent(gemm_backend):
    case = FOUR_GROUPS((1, 130, 0, 129))
    operands, actual = check(case)
    exact = case.answers(*operands)
    for name in ("y", "dx"):
        assert SAME_MATHS < relative_error(actual[name], exact[name]) < UNQUANTIZED


def test_scales_follow_each_block(gemm_backend):
    case = dataclasses.replace(FOUR_GROUPS((1, 130, 0, 129)), bias=False)
    x, w, _, dy = case.operands(integers=False)
    x[5], x[6, :128], w[1, :, 128:] = 0, 0, 0
    x[7] *= 2.0**40
    x[8] *= 2.0**-40
    w[3, :128] *= 2.0**-12
    y, expected = case.run(x, w, None, dy)["y"], fp8_answers(case, x, w, None, dy)["y"]
    assert not y[5].any()
    assert not y[1:131, 128:].any()
    assert_close(list(y), list(expected), tolerance=SAME_MATHS)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_poison_stays_in_its_own_row_or_group(poison, gemm_backend):
    case = FOUR_GROUPS((1, 130, 40, 129))
    x, w, b, dy = case.operands(integers=False)
    clean = case.run(x, w, b, dy)
    x[77, 3] = dy[77, 130] = w[2, 0, 0] = poison
    actual, touched = case.run(x, w, b, dy), [77, *range(131, 171)]
    for name in ("y", "dx"):
        assert_exact(np.delete(actual[name], touched, 0), np.delete(clean[name], touched, 0))
        assert np.isnan(actual[name][77]).all()


@pytest.mark.parametrize("transpose_rhs", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@emulated_and_real
def test_weights_quantised_beforehand(gated, transpose_rhs, gemm_backend):
    case = Case(70, 144, 144, (1, 0, 60), bias=True, transpose_rhs=transpose_rhs)
    x, w, b, dy = case.operands(integers=False)
    w[..., 72:] *= 64

    @jax.jit
    def function(x, w, b, dy):
        weights = te.quantize(w, gated=gated)
        options = {"bias": b, "transpose_rhs": transpose_rhs}
        y, pull_back = jax.vjp(lambda x: te.grouped_gemm(x, weights, case.sizes, **options), x)
        return y, *pull_back(dy), weights.dequantize()

    def by_halves(array, square=False):
        return np.concatenate([rounded(a, square) for a in np.split(array, 1 + gated, -1)], -1)

    # The operand that meets N is quantised in the weights' own blocks.
    rows = (by_halves(x), rounded(dy)) if transpose_rhs else (rounded(x), by_halves(dy))
    expected = case.answers(rows[0], by_halves(w, square=True), b, rows[1])
    y, dx, dequantized = function(x, w, b, dy)
    assert_close((y, dx), (expected["y"], expected["dx"]), tolerance=SAME_MATHS)
    assert_close(dequantized[::2], by_halves(w, square=True)[::2])


@pytest.mark.parametrize(("gated", "blocks"), [(False, 3), (True, 4)])
def test_checkpoint_blocks_round_trip_bit_for_bit(gated, blocks):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 127, (2, 272, 130), np.uint8).view(E4M3)
    scales = rng.random((2, blocks, 2), np.float32)
    weights = te.QuantizedWeights.from_blocks(values, scales, gated=gated)
    assert weights.shape == (2, 130, 272)
    assert_exact(weights.to_blocks(), (values, scales))
    last = jax.tree.map(lambda leaf: leaf[1], weights)
    assert last.dequantize()[129, 271] == np.float32(values[1, 271, 129]) * scales[1, -1, 1]


def ones(*shape, dtype=jnp.bfloat16):
    return np.ones(shape, dtype)


def with_half_the_scales():
    weights = te.quantize(ones(1, 256, 8))
    return jax.tree.map(lambda x: x[..., :1] if x.dtype == np.float32 else x, weights)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (
            lambda: te.grouped_gemm(ones(4, 8), ones(1, 8, 8), [4], quantization="mxfp8"),
            ValueError,
            'None or "fp8"; got .mxfp8',
        ),
        (
            lambda: te.grouped_gemm(
                ones(4, 8, dtype="int8"), ones(1, 8, 8), [4], quantization="fp8"
            ),
            TypeError,
            "With FP8, lhs must be",
        ),
        (
            lambda: te.grouped_gemm(ones(4, 9), te.quantize(ones(1, 8, 8)), [4]),
            ValueError,
            "rhs must have shape .* K=9",
        ),
        (
            lambda: te.grouped_gemm(ones(4, 256), with_half_the_scales(), [4]),
            ValueError,
            r"scales must have shape \[1, 1, 2\]",
        ),
        (lambda: te.quantize(ones(8)), ValueError, r"w must have shape \[..., K, N\]"),
        (lambda: te.quantize(ones(8, 7), gated=True), ValueError, "even number of columns; got 7"),
        (lambda: te.quantize(ones(8, 8, dtype="int32")), TypeError, "With FP8, w must be"),
        (
            lambda: te.QuantizedWeights.from_blocks(ones(8, 8), ones(1, 1)),
            TypeError,
            "values must be float8_e4m3fn",
        ),
        (
            lambda: te.QuantizedWeights.from_blocks(ones(129, 8, dtype=E4M3), ones(1, 2)),
            ValueError,
            r"scales must have shape \[2, 1\].*got \[1, 2\]",
        ),
    ],
)
def test_bad_arguments(attempt, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(attempt)


@pytest.mark.parametrize(
    ("platform", "capability", "n", "expected", "is_emulated"),
    [
        ("cuda", "9.0", 136, "v2", False),
        ("cuda", "9.0", 43, "v2", True),
        ("cuda", "8.0", 136, "v2", True),
        ("cpu", "auto", 136, "cpu", True),
    ],
)
def test_explain_says_when_fp8_is_emulated(
    platform, capability, n, expected, is_emulated, cuda_library
):
    case = FP8(16, 200, n, (7, 9))
    args = (*case.operands(), np.int32(case.sizes))
    function = functools.partial(value_and_grads, quantization="fp8")
    with (
        te.config.compute_capability(capability),
        te.config.enforce_v2_grouped_gemm(platform == "cuda"),
    ):
        calls = te.explain(function, *args, platform=platform).calls
        targets = re.findall(r"@(te_grouped_\w+)_r\d+", lower_for(platform, function, *args))
    assert {call.backend for call in calls} == {expected}
    forward, backward = (call for call in calls if call.step == "grouped_gemm_fp8")
    assert (forward.is_backward, backward.is_backward) == (False, True)
    assert ("emulated" in forward.reason) == is_emulated
    assert targets[0] == f"te_grouped_gemm_{expected if is_emulated else 'fp8'}"
    assert f"te_grouped_weight_grad_{expected}" in targets


def test_enforcement_names_the_line():
    message = r"fp8_test.py:\d+: enforce_v2_grouped_gemm is on"
    with te.config.enforce_v2_grouped_gemm(True), pytest.raises(RuntimeError, match=message):
        lower_for(
            "cpu", lambda w: te.grouped_gemm(ones(4, 8), w, [4], quantization="fp8"), ones(1, 8, 8)
        )


SHARDED = FP8(32, 256, 256, (9, 0, 14, 6), "float32", bias=True)


@pytest.mark.parametrize(
    ("axis_type", "m", "k", "n", "g"),
    [
        ("Explicit", None, "x", "y", None),
        ("Explicit", "x", None, None, "y"),
        ("Auto", None, "x", "y", None),
        ("Auto", "x", None, None, "y"),
        ("Explicit", None, ("x", "y"), None, None),  # Shards of half a block are gathered.
    ],
)
def test_sharding_changes_no_scale(axis_type, m, k, n, g):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType[axis_type],) * 2, devices=jax.devices("cpu"))
    x, w, b, dy = (NamedSharding(mesh, s) for s in (P(m, k), P(g, k, n), P(g, n), P(m, n)))
    operands = SHARDED.operands(integers=False)
    args = (*jax.device_put(operands, (x, w, b, dy)), np.int32(SHARDED.sizes))
    function = jax.jit(
        functools.partial(value_and_grads, quantization="fp8"),
        out_shardings={"y": dy, "dx": x, "dw": w, "db": b},
    )
    with jax.set_mesh(mesh):
        compiled = function.lower(*args).compile()
    assert_close(compiled(*args), fp8_answers(SHARDED, *operands), tolerance=SAME_MATHS)
    gathered = re.findall(r"\w+\[([\d,]+)\]\S* all-gather", compiled.as_text())
    largest = max((np.prod(list(map(int, shape.split(",")))) for shape in gathered), default=0)
    assert (largest >= operands[0].size) == isinstance(k, tuple)


@pytest.mark.usefixtures("on_cpu")
def test_shard_map_remat_and_vmap():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    x, w, _, dy = SHARDED.operands(integers=False)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    def expert_parallel(x, w):
        offset = jax.lax.axis_index("x")
        y = te.grouped_gemm(x, w, SHARDED.sizes, group_offset=offset, quantization="fp8")
        return jax.lax.psum(y, "x")

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None))
    def function(x, w):
        y, pullback = jax.vjp(jax.checkpoint(expert_parallel), x, w)
        return [y, *pullback(dy)]

    expected = list(fp8_answers(SHARDED, x, w, None, dy).values())[:3]
    actual = [np.asarray(result)[1] for result in function(np.stack([-x, x]), w)]
    assert_close(actual, expected, tolerance=SAME_MATHS)


@pytest.mark.gpu
def test_the_step_is_captured_and_replayed_with_new_sizes():
    cases = [FP8(64, 256, 256, sizes) for sizes in [(16,) * 4, (0, 60, 1, 0)]]
    first, second = ((*c.operands(integers=False), np.int32(c.sizes)) for c in cases)
    compiled = compile_for_graphs(functools.partial(value_and_grads, quantization="fp8"), *first)
    for _ in range(3):
        jax.block_until_ready(compiled(*first))
    results, kernels = launches(compiled, *second)
    assert_close(results, fp8_answers(cases[1], *second[:4]), tolerance=SAME_MATHS)
    assert all(kernel.in_graph for kernel in kernels), kernels


def test_quantised_weights_print_with_any_leaves():
    weights = te.quantize(jnp.ones((2, 16, 8)))
    assert "[2, 16, 8]" in repr(weights)
    assert "float8_e4m3fn" in repr(jax.tree.map(lambda leaf: leaf.dtype, weights))
