"""The contract, on every backend, forward and backward, against float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from te_jax._src.core.call import Call
from te_jax._src.gemm import primitives as primitives
from tests.gemm.cases import (
    Case,
    answers,
    assert_exact,
    check,
    each,
    row_ranges,
    uneven,
    value_and_grads,
)
from tests.support import GPU_BACKENDS, assert_close, relative_error

INT32_MAX = 2**31 - 1


FOUR_GROUPS = functools.partial(Case, 300, 72, 136, bias=True)


@pytest.mark.memcheck
@each(
    uneven=FOUR_GROUPS((1, 130, 40, 129)),
    empty_groups=FOUR_GROUPS((0, 171, 0, 129)),
    all_empty=FOUR_GROUPS((0, 0, 0, 0)),
    one_dominant=FOUR_GROUPS((0, 0, 0, 300)),
    rows_past_the_last_group=FOUR_GROUPS((5, 0, 7, 0)),
    negative=FOUR_GROUPS((100, -50, 100, -INT32_MAX - 1)),
    past_the_end=FOUR_GROUPS((200, 150, 1, 7)),
    sum_wraps_int32=FOUR_GROUPS((3, INT32_MAX, INT32_MAX, 5)),
)
def test_any_sizes(case, gemm_backend):
    check(case)


@each(
    int8=FOUR_GROUPS((127, 127, -3, 127), sizes_dtype="int8"),
    uint32=FOUR_GROUPS((7, 2**32 - 1, 5, 0), sizes_dtype="uint32"),
    int64=FOUR_GROUPS((7, -(2**32) + 9, 2**32 + 1, 5), sizes_dtype="int64"),
)
def test_sizes_of_other_dtypes_do_not_wrap(case, gemm_backend):
    with jax.enable_x64(case.sizes_dtype == "int64"):
        check(case)


TWO_OF_FIVE = functools.partial(Case, 300, 72, 136, (9, 131, 0, 140, 11), groups=2, bias=True)


@pytest.mark.memcheck
@pytest.mark.parametrize("offset", [0, 1, 2, 3, 4, 5, -1, -2, INT32_MAX, -INT32_MAX - 1])
def test_any_offset(offset, gemm_backend):
    check(TWO_OF_FIVE(offset=offset))


@pytest.mark.memcheck
@each(
    odd=Case(17, 1025, 43, (1, 3, 0, 13), bias=True),
    odd_transposed=Case(17, 43, 129, (1, 3, 0, 13), "float32", transpose_rhs=True),
    one_element=Case(1, 1, 1, (1,), "float16"),
    narrowest_for_tma=Case(9, 8, 8, (4, 5)),
    decode=Case(8, 128, 264, uneven(8, 64)),
    wide_result=FOUR_GROUPS((1, 130, 0, 129), out_dtype="float32", transpose_rhs=True),
)
def test_any_shape(case, gemm_backend):
    check(case)


@each(
    no_rows=Case(0, 8, 16, (0, 3), bias=True),
    no_k=Case(5, 0, 16, (1, 3), bias=True),
    no_n=Case(5, 8, 0, (1, 3), bias=True),
    no_groups=Case(5, 8, 16, (), bias=True),
    most_groups=Case(700, 8, 8, uneven(690, 16_384)),
    empty_groups_between_tiles=Case(16, 64, 32, (8, 0, 8, 0), bias=True),
)
def test_extreme_shapes(case, gemm_backend):
    check(case)


def random_case(seed):
    rng = np.random.default_rng(seed)

    def width():
        return int(rng.integers(1, 40) * 8 if rng.random() < 0.75 else rng.integers(1, 200))

    m, total = int(rng.integers(1, 700)), int(rng.integers(1, 12))
    sizes = rng.multinomial(m if rng.random() < 0.6 else m // 2, rng.dirichlet([0.6] * total))
    hostile = rng.choice([0, -1, -m, m, INT32_MAX, -INT32_MAX - 1], total)
    sizes = np.where(rng.random(total) < 0.15, hostile, sizes)
    groups = int(rng.integers(1, total + 1)) if rng.random() < 0.3 else None
    return Case(
        m,
        width(),
        width(),
        tuple(sizes.tolist()),
        dtype=str(rng.choice(["bfloat16", "float16", "float32"])),
        out_dtype="float32" if rng.random() < 0.25 else None,
        bias=rng.random() < 0.5,
        transpose_rhs=rng.random() < 0.5,
        groups=groups,
        offset=groups and int(rng.integers(0, total - groups + 1)),
    )


@pytest.mark.parametrize("seed", range(16))
def test_random_problems(seed, gemm_backend):
    check(random_case(seed))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_real_numbers(dtype, gemm_backend):
    case = FOUR_GROUPS((1, 130, 0, 129), dtype)
    operands = case.operands(integers=False)
    uses_tf32 = dtype == "float32" and gemm_backend in GPU_BACKENDS
    assert_close(case.run(*operands), case.answers(*operands), "tf32" if uses_tf32 else dtype)


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "highest"), ("float64", None)])
def test_full_precision_is_kept_or_refused(dtype, precision, gemm_backend):
    case = FOUR_GROUPS((1, 130, 0, 129), dtype, precision=precision)
    operands = case.operands(integers=False)
    with jax.enable_x64(dtype == "float64"):
        if gemm_backend.startswith("v2"):
            with pytest.raises(RuntimeError, match="the problem is unsupported"):
                case.run(*operands)
        else:
            assert_close(case.run(*operands), case.answers(*operands), dtype)


def test_long_sums_are_accumulated_in_float32(gemm_backend):
    # In bfloat16 a running sum of ones stops at 256.
    for m, k in [(4096, 8), (8, 4096)]:
        operands = [np.ones(shape, jnp.bfloat16) for shape in [(m, k), (1, k, 8), (1, 8), (m, 8)]]
        case = Case(m, k, 8, (m,), bias=True)
        assert_exact(case.run(*operands), case.answers(*operands))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("operand", ["x", "w", "b", "dy"])
def test_one_groups_poison_reaches_no_other(operand, poison, gemm_backend):
    case = FOUR_GROUPS((1, 130, 40, 129))
    x, w, b, dy = case.operands()
    expected = case.answers(x, w, b, dy)
    rows, group = slice(131, 171), 2
    {"x": x[rows], "w": w[group], "b": b[group], "dy": dy[rows]}[operand][...] = poison
    actual = case.run(x, w, b, dy)

    def others(results):
        return {k: np.delete(v, rows if len(v) == case.m else group, 0) for k, v in results.items()}

    assert_exact(others(actual), others(expected))
    assert not np.isfinite(actual["dx" if operand == "dy" else "y"][rows]).any()


def test_one_rows_poison_reaches_no_other(gemm_backend):
    case = FOUR_GROUPS((1, 130, 40, 129))
    x, w, b, dy = case.operands()
    expected = case.answers(x, w, b, dy)
    x[77, -1] = dy[77, 0] = np.nan
    actual = case.run(x, w, b, dy)
    for name in ("y", "dx"):
        assert_exact(np.delete(actual[name], 77, 0), np.delete(expected[name], 77, 0))


def test_every_run_gives_the_same_bits(gemm_backend):
    case = Case(3000, 72, 136, (2900, 0, 63, 37), "float16", "float32", bias=True)
    operands = case.operands(integers=False)
    first = case.run(*operands)
    for _ in range(2):
        assert_exact(case.run(*operands), first)


@pytest.mark.memcheck
@pytest.mark.parametrize("out_dtype", ["bfloat16", "float32"])
def test_the_weight_gradient_adds_to_an_initial_value(out_dtype, gemm_backend):
    case = FOUR_GROUPS((1, 130, 0, 129))
    x, w, b, dy = case.operands()
    initial = (np.arange(w.size).reshape(w.shape) % 17).astype(out_dtype)

    @jax.jit
    def add(x, dy, sizes, initial):
        call = Call.here("experts")
        return primitives.weight_grad(x, dy, sizes, None, initial, call=call, num_groups=4)

    expected = case.answers(x, w, b, dy)["dw"] + initial.astype(np.float64)
    assert_exact(add(x, dy, np.int32(case.sizes), initial), expected)


@pytest.mark.parametrize("gemm_backend", ["cpu", "reference"], indirect=True)
def test_temporaries_do_not_grow_with_groups_times_rows(gemm_backend):
    m, g, k = 32_768, 64, 1024
    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(m, k), (g, k, k)])
    sizes = jax.ShapeDtypeStruct((g,), jnp.int32)
    compiled = jax.jit(value_and_grads).lower(x, w, None, x, sizes).compile()
    operand_bytes = 2 * (x.size + w.size)
    allowed = operand_bytes // 100 if gemm_backend == "cpu" else 10 * operand_bytes
    assert compiled.memory_analysis().temp_size_in_bytes <= allowed < 2 * g * x.size


# An H100 has 132 SMs, and the largest tile is 128 x 256.
MANY_TILES = functools.partial(Case, 9000, 328, 1416)


@pytest.mark.gpu
@each(
    uneven=MANY_TILES(uneven(8900, 24), bias=True),
    dominant=MANY_TILES((3, 0, 8700, 1, 0, 255, 41), "float16", transpose_rhs=True),
    wide_result=MANY_TILES(uneven(9000, 40), out_dtype="float32", bias=True, offset=7, groups=25),
    float32=Case(5000, 328, 1416, uneven(5000, 8), "float32", bias=True),
    whole_tiles=Case(4096, 1024, 1024, (512,) * 8),
    few_long_groups=Case(40_000, 128, 264, (25_000, 0, 14_999)),
    many_short_groups=Case(6000, 136, 520, uneven(6000, 300), transpose_rhs=True),
    gpt_oss=Case(300, 2880, 2880, (100, 0, 200), bias=True),
    decode_8=Case(8, 1024, 768, uneven(8, 16), bias=True),
    decode_64=Case(64, 768, 520, uneven(64, 32), "float16", transpose_rhs=True),
    decode_512=Case(512, 520, 768, uneven(512, 32)),
)
def test_model_sized_problems(case):
    """One test for all backends, since the float64 answers take longest."""
    operands, results = case.operands(), {}
    for name in GPU_BACKENDS:
        with te.config.grouped_gemm_backend(name):
            results[name] = case.run(*operands)
    assert_exact(results, dict.fromkeys(GPU_BACKENDS, case.answers(*operands)))


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("gemm_backend", ["v2", "v2_portable"], indirect=True)
@pytest.mark.parametrize("margin", [129, 1024])
def test_a_margin_leaves_few_sms_with_many_tiles_each(margin, gemm_backend):
    with te.config.sm_margin(margin):
        check(Case(1500, 264, 520, uneven(1400, 6), bias=True))


@pytest.mark.gpu
def test_default_float32_is_as_accurate_as_jaxs_own_dot():
    case = Case(256, 512, 256, (256,), "float32")
    x, w, b, dy = case.operands(integers=False)
    expected = case.answers(x, w, b, dy)["y"]
    ours = relative_error(case.run(x, w, b, dy)["y"], expected)
    assert ours <= 1.5 * relative_error(jnp.dot(x, w[0], precision="TF32_TF32_F32"), expected)


@pytest.mark.gpu
def test_past_two_billion_elements():
    """One test for all cases and backends, so that only one process holds the 15 GB."""

    @functools.partial(jax.jit, static_argnums=0)
    def pattern(shape):
        index = sum(
            jax.lax.broadcasted_iota(jnp.uint32, shape, d) * 7919**d for d in range(len(shape))
        )
        return (index * index % 251 % 9).astype(jnp.bfloat16) - 4

    rows = Case(38_000 * 8, 7168, 64, (150_000, 0, 153_700, 300))
    weights = Case(256 * 3, 7168, 2048, (3,) * 256)
    for case in (weights, rows, dataclasses.replace(rows, transpose_rhs=True)):
        g, flip = len(case.sizes), case.transpose_rhs
        x, dy = pattern((case.m, case.k)), pattern((case.m, case.n))
        w = pattern((g, case.n, case.k) if flip else (g, case.k, case.n))
        last = row_ranges(case.sizes, case.m, g)[-1]

        @jax.jit
        def of_last_group(x, w, dy, sizes, last=last, flip=flip):
            all_ = value_and_grads(x, w, None, dy, sizes, transpose_rhs=flip)
            return all_ | {"y": all_["y"][last], "dx": all_["dx"][last], "dw": all_["dw"][-1:]}

        expected = answers(x[last], w[-1:], None, dy[last], case.sizes[-1:], transpose_rhs=flip)
        for name in GPU_BACKENDS:
            with te.config.grouped_gemm_backend(name):
                actual = of_last_group(x, w, dy, np.int32(case.sizes))
            assert_exact({name: actual}, {name: expected})
        del x, w, dy
