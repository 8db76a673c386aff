"""What grouped_gemm accepts, how it promotes, and what it says of bad input."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from tests.gemm.cases import answers, assert_exact

pytestmark = pytest.mark.usefixtures("on_cpu")

X = np.arange(48, dtype=np.float32).reshape(6, 8) % 5
W = np.arange(96, dtype=np.float32).reshape(3, 8, 4) % 3
SIZES = np.int32([1, 2, 3])


def typed(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lhs": typed(2, 3, 8)}, ValueError, r"lhs must have shape \[M, K\]; got \[2, 3, 8\]"),
        ({"rhs": typed(8, 4)}, ValueError, r"rhs must have shape \[G, K, N\]"),
        ({"rhs": typed(3, 7, 4)}, ValueError, r"rhs .* with K=8; got \[3, 7, 4\]"),
        ({"transpose_rhs": True}, ValueError, r"rhs must have shape \[G, N, K\] with K=8"),
        ({"transpose_rhs": "yes"}, TypeError, "transpose_rhs must be a bool"),
        ({"group_sizes": [3, 3]}, ValueError, r"group_sizes .* with G=3; got \[2\]"),
        ({"group_sizes": 6}, ValueError, r"group_sizes must have shape \[G\]"),
        ({"group_sizes": typed(3)}, TypeError, "group_sizes must have an integer dtype; got float"),
        ({"group_sizes": [True] * 3}, TypeError, "group_sizes must have an integer dtype"),
        ({"group_sizes": None}, TypeError, "group_sizes must"),
        ({"bias": typed(4)}, ValueError, r"bias must have shape \[G, N\] with G=3, N=4; got \[4\]"),
        ({"bias": typed(3, 4, dtype="int32")}, TypeError, "bias must be bfloat16"),
        ({"lhs": None}, TypeError, "lhs must be an array; got NoneType"),
        ({"lhs": typed(6, 8, dtype="complex64")}, TypeError, "lhs must be .*; got complex64"),
        ({"rhs": typed(3, 8, 4, dtype="float8_e4m3fn")}, TypeError, "rhs must be .*; got float8"),
        ({"lhs": X.astype("int8"), "rhs": W.astype("int8")}, TypeError, "lhs must be .*; got int8"),
        ({"preferred_element_type": "int32"}, TypeError, "preferred_element_type must be"),
        ({"precision": "best"}, ValueError, "Precision argument"),
        ({"precision": "F64_F64_F64"}, ValueError, "pass float64 operands"),
        ({"quantization": "int3"}, ValueError, "quantization must be .*; got 'int3'"),
        ({"group_offset": 1}, ValueError, "group_offset must be from 0 to 0, .*; got 1"),
        ({"group_offset": -1}, ValueError, "group_offset must be from 0 to 0, .*; got -1"),
        ({"group_offset": [0, 0]}, ValueError, r"group_offset must have shape \[\] or \[1\]"),
        ({"group_offset": 0.5}, TypeError, "group_offset must have an integer dtype"),
        ({"group_offset": 0, "group_sizes": [6]}, ValueError, "at least rhs's 3 groups; got 1"),
        ({"lhs": typed(2**30 + 1, 8)}, ValueError, "At most 1,073,741,824 rows in lhs"),
        ({"rhs": typed(16_385, 8, 4)}, ValueError, "At most 16,384 groups in rhs.*16,385"),
        (
            {"group_sizes": typed(16_385, dtype="int32"), "group_offset": 0},
            ValueError,
            "At most 16,384 groups in group_sizes",
        ),
    ],
)
def test_bad_arguments_are_refused_at_trace_time(changes, error, message):
    arguments = {"lhs": X, "rhs": W, "group_sizes": SIZES} | changes
    traced = {k: v for k, v in arguments.items() if isinstance(v, jax.ShapeDtypeStruct)}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda traced: te.grouped_gemm(**arguments | traced), traced)


def test_the_limits_themselves_are_allowed():
    args = typed(2**30, 8), typed(16_384, 8, 4), typed(16_384, dtype="int32")
    assert jax.eval_shape(te.grouped_gemm, *args).shape == (2**30, 4)


def test_dtypes_promote_as_in_ragged_dot():
    floats = ["bfloat16", "float16", "float32", "float64"]
    with jax.enable_x64():
        for a, b, preferred in itertools.product(floats, [*floats, "int8"], [None, *floats]):
            ours, theirs = (
                jax.eval_shape(
                    lambda x, w, f=f, dtype=preferred: f(x, w, SIZES, None, dtype),
                    typed(6, 8, dtype=a),
                    typed(3, 8, 4, dtype=b),
                )
                for f in (te.grouped_gemm, jax.lax.ragged_dot)
            )
            assert ours.dtype == theirs.dtype, (a, b, preferred)


@pytest.mark.parametrize(
    ("a", "b", "preferred"),
    [
        ("bfloat16", "float32", None),
        ("float16", "bfloat16", None),
        ("float32", "float32", "float16"),
    ],
)
def test_mixed_dtypes_give_right_values_and_gradients_of_each_operands_dtype(a, b, preferred):
    @jax.jit
    def function(x, w):
        y, pullback = jax.vjp(lambda x, w: te.grouped_gemm(x, w, SIZES, None, preferred), x, w)
        return [y, *pullback(jnp.ones_like(y))]

    y, dx, dw = function(X.astype(a), W.astype(b))
    assert (dx.dtype, dw.dtype) == (a, b)
    assert_exact([y, dx, dw], list(answers(X, W, None, np.ones(y.shape), SIZES).values())[:3])


@pytest.mark.parametrize("sizes", [[1, 2**32 + 1, 3], np.array([1, 2**63, 0], np.uint64)])
def test_host_integers_do_not_wrap_without_x64(sizes):
    with pytest.raises(ValueError, match=r"group_sizes add up to \d{10}, but lhs has 6 rows"):
        te.grouped_gemm(X, W, sizes)


@pytest.mark.parametrize("offset", [1, np.int64(1), [1], np.uint8([1])], ids=repr)
def test_static_offsets(offset):
    expected = answers(X, W[1:], None, np.ones((6, 4)), SIZES, offset=1)["y"]
    assert_exact(te.grouped_gemm(X, W[1:], SIZES, group_offset=offset), expected)


def loss(x, sizes, offset):
    return te.grouped_gemm(x, W, sizes, group_offset=offset).sum()


@pytest.mark.parametrize("function", [loss, jax.jit(jax.grad(loss))], ids=["eager", "jit_of_grad"])
@pytest.mark.parametrize(
    ("sizes", "offset", "fault"),
    [
        ([1, -2, 3], 0, r"group_sizes\[1\] is negative: -2"),
        ([1, 2**31 - 1, 2**31 - 1], 0, "group_sizes add up to 4294967295, but lhs has 6 rows"),
        ([1, 2, 3], 2, "group_offset must be from 0 to 0"),
    ],
)
def test_check_values_reports_bad_values(sizes, offset, fault, function):
    args = X, jnp.array(sizes), jnp.array([offset])
    assert np.isfinite(function(*args)).all()
    good = X, SIZES, np.int32([0])
    unchecked = function(*good)
    with te.config.check_values(True):
        with pytest.raises((ValueError, RuntimeError), match=rf"arguments_test.py:\d+, {fault}"):
            jax.block_until_ready(function(*args))
        np.testing.assert_array_equal(function(*good), unchecked)
