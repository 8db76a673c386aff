"""`permute` and `unpermute` on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import te_jax as te
from te_jax._src.core.call import Call
from te_jax._src.permute.primitives import gather_rows, sum_slots
from tests.layer import oracle
from tests.layer.cases import backend_fixture, each, normal
from tests.support import assert_close, run_dirty

backend = backend_fixture("cpu", "reference", "v2")


def draw_ids(tokens, top_k, num_experts):
    """Skewed ids, with repeats within a token and some out of range on both sides."""
    rng = np.random.default_rng(0)
    ids = (rng.random((tokens, top_k)) ** 2 * (num_experts + 1)).astype(np.int32)
    return np.where(rng.random(ids.shape) < 0.1, np.int32(-(2**31)), ids)


@functools.partial(jax.jit, static_argnums=2)
def there_and_back(x, ids, num_experts, rows, weights, dy):
    permuted, sizes, plan = te.permute(x, ids, num_experts)
    y, pull_back = jax.vjp(lambda rows, weights: te.unpermute(rows, plan, weights), rows, weights)
    return permuted, sizes, te.unpermute(rows, plan), y, *pull_back(dy)


@pytest.mark.memcheck
@each(
    "tokens, top_k, num_experts, width, dtype",
    one_token=(1, 8, 128, 64, "bfloat16"),
    one_slot=(77, 1, 3, 1040, "float16"),
    two_slots=(300, 2, 8, 264, "bfloat16"),
    odd_width=(90, 3, 5, 43, "bfloat16"),
    most_slots=(33, 64, 70, 20, "float32"),
    many_tokens=(5003, 6, 300, 8, "float32"),
    most_blocks=(40_000, 8, 128, 1, "float32"),
    most_experts=(2500, 2, 16384, 1, "float32"),
    float64=(40, 9, 4, 6, "float64"),
    no_tokens=(0, 2, 4, 8, "bfloat16"),
    no_width=(6, 2, 4, 0, "bfloat16"),
)
def test_matches_numpy(tokens, top_k, num_experts, width, dtype, backend):
    ids = draw_ids(tokens, top_k, num_experts)
    slots, sizes = oracle.sorted_slots(ids, num_experts)
    owners, used = slots // top_k, len(slots)
    x, dy = (normal(tokens, width, dtype=dtype, seed=seed) for seed in (1, 2))
    rows, weights = normal(tokens * top_k, width, dtype=dtype), normal(tokens, top_k)
    weights = weights.astype(np.result_type(weights, dtype))
    rows[used:] = weights[(ids < 0) | (ids >= num_experts)] = np.nan

    with jax.enable_x64(dtype == "float64"):
        run = lambda x, ids, *rest: there_and_back(x, ids, num_experts, *rest)  # noqa: E731
        dirty = x, np.zeros_like(ids), rows, weights, dy
        actual = jax.device_get(run_dirty(run, x, ids, rows, weights, dy, dirty_args=dirty))

    permuted = np.zeros_like(rows)
    permuted[:used] = x[owners]
    assert actual[0].tobytes() == permuted.tobytes()
    np.testing.assert_array_equal(actual[1], sizes)

    rows, dy, row_weights = map(oracle.wide, (rows[:used], dy, weights.ravel()[slots, None]))
    total, y, drows, dweights = (np.zeros(a.shape) for a in (x, x, permuted, weights))
    np.add.at(total, owners, rows)
    np.add.at(y, owners, row_weights * rows)
    drows[:used] = row_weights * dy[owners]
    dweights.flat[slots] = (rows * dy[owners]).sum(1)
    assert_close(list(actual[2:]), [total, y, drows, dweights])


@pytest.mark.parametrize("unused", [-1, 2, 2**32])
def test_unused_slots_are_neither_counted_nor_summed(unused, backend):
    x, ids = np.float32([[1], [10], [100]]), np.array([[0, unused], [1, 0], [unused, unused]])
    with jax.enable_x64(True):  # Bad ids on the host would be an error.
        rows, sizes, plan = te.permute(x, jnp.asarray(ids), 2)
    assert sizes.tolist() == [2, 1]
    assert rows.ravel().tolist() == [1, 10, 10, 0, 0, 0]
    assert te.unpermute(rows, plan).ravel().tolist() == [1, 20, 0]


def test_sums_are_accumulated_in_float32(backend):
    _, _, plan = te.permute(np.zeros((1, 1), np.float32), np.arange(64)[None], 64)
    rows = np.array([256, *[1] * 62, -256], "bfloat16")[:, None]
    assert te.unpermute(rows, plan).item() == 62


@pytest.mark.memcheck
def test_windows_of_a_plan_add_up_to_the_whole(backend):
    ids, x, weights = draw_ids(50, 3, 5), normal(50, 16), normal(50, 3)

    @jax.jit
    def in_windows(x, weights, starts):
        plan, call = te.permute(x, jnp.asarray(ids), 5)[2], Call.here("test")
        total, sizes = None, 0
        for start in starts:
            window = plan.window(start, 64)
            rows = gather_rows(x, window, call=call)
            total = sum_slots(rows, window, weights, total, call=call)
            sizes += window.group_sizes
        return total, sizes

    total, sizes = in_windows(x, weights, np.int32([0, 64, 128, 192]))
    assert_close(total, x * np.where((ids >= 0) & (ids < 5), weights, 0).sum(1, keepdims=True))
    np.testing.assert_array_equal(sizes, oracle.sorted_slots(ids, 5)[1])


def test_derivatives_of_every_order_and_mode(on_cpu):
    ids = draw_ids(5, 2, 3)

    @jax.jit
    def function(x, weights):
        rows, _, plan = te.permute(x, jnp.asarray(ids), 3)
        return te.unpermute(jnp.sin(rows), plan, weights) * te.unpermute(rows, plan)

    with jax.enable_x64(True):
        check_grads(function, (normal(5, 3, dtype="f8"), normal(5, 2, dtype="f8")), order=2)
