"""`te_jax.ep.dispatch` and `combine` against NumPy, on several devices of one process."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from te_jax._src.core.versions import compute_on
from te_jax._src.ep import transports as ep_select
from tests.ep.layers import make_mesh
from tests.support import assert_close, run_dirty

RANKS, TOKENS, TOP_K, EXPERTS, WIDTH = 4, 6, 3, 8, 5
LOCAL = EXPERTS // RANKS


def routings():
    """[RANKS * TOKENS, TOP_K] each: random, unused and repeated ids, and the extremes."""
    rng, shape = np.random.default_rng(0), (RANKS * TOKENS, TOP_K)
    yield from (rng.integers(-1, EXPERTS + 1, shape) for _ in range(8))
    yield from (rng.integers(0, 3, shape) for _ in range(4))
    yield rng.choice([-(2**31), 2**31 - 1, 7], shape)
    yield from (np.full(shape, expert) for expert in (0, EXPERTS - 1, -1))


def expected_results(x, ids, weights, dy, capacity):
    """What `step` returns, in float64."""
    x, weights, dy = (array.astype(np.float64) for array in (x, weights, dy))
    rows = np.zeros((RANKS, capacity, WIDTH))
    sizes, needed = np.zeros((RANKS, LOCAL), int), np.zeros(RANKS, int)
    kept = np.zeros(ids.shape, bool)
    for rank in range(RANKS):
        slots = np.flatnonzero(ids // LOCAL == rank)
        needed[rank], slots = len(slots), slots[:capacity]
        kept.flat[slots] = True
        slots = slots[np.argsort(ids.flat[slots], kind="stable")]
        rows[rank, : len(slots)] = x[slots // TOP_K]
        sizes[rank] = np.bincount(ids.flat[slots] % LOCAL, minlength=LOCAL)
    scales = np.where(kept, ids // LOCAL + 1, 0)
    factor = np.where(kept, weights * scales, 0).sum(1, keepdims=True)
    gradients = factor * dy, scales * (x * dy).sum(1, keepdims=True)
    counts = sizes.ravel(), needed, np.maximum(needed - capacity, 0)
    return (factor * x, gradients), (rows.reshape(-1, WIDTH), *counts)


def make_step(mesh, capacity, axis_name="ep", check_vma=True):
    """Rank r's "experts" multiply by r + 1, and leave NaN in the rows that no group has."""

    def layer(ids, x, weights):
        rows, sizes, handle = te.ep.dispatch(
            x, ids, EXPERTS, axis_name=axis_name, capacity=capacity
        )
        results = rows * (jax.lax.axis_index(axis_name) + 1).astype(x.dtype)
        results = jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), results, jnp.nan)
        y = te.ep.combine(results, handle, weights)
        return y, (rows, sizes, handle.needed[None], handle.dropped[None])

    specs = {"in_specs": P(axis_name), "out_specs": P(axis_name)}

    @jax.jit
    def step(x, ids, weights, dy):
        sharded = jax.shard_map(layer, mesh=mesh, check_vma=check_vma, **specs)
        y, pull_back, exact = jax.vjp(functools.partial(sharded, ids), x, weights, has_aux=True)
        return (y, pull_back(dy)), exact

    return step


def check_all_routings(step, capacity, dtype="float32"):
    rng = np.random.default_rng(1)
    x, dy = rng.normal(size=(2, RANKS * TOKENS, WIDTH)).astype(jnp.dtype(dtype))
    for ids in routings():
        weights = np.where((ids >= 0) & (ids < EXPERTS), rng.random(ids.shape), np.nan)
        inputs = x, ids.astype(np.int32), weights.astype(x.dtype), dy
        sums, exact = run_dirty(step, *inputs)
        expected_sums, expected_exact = expected_results(*inputs, capacity or ids.size)
        assert_close(sums, expected_sums)
        for actual, expected in zip(exact, expected_exact, strict=True):
            np.testing.assert_array_equal(np.asarray(actual, np.float64), expected)


# The worst case; whole segments with drops; segments moved in passes; and room to spare.
@pytest.mark.parametrize("capacity", [None, 24, 7, 100])
def test_values_gradients_and_counts(capacity):
    check_all_routings(make_step(make_mesh(ep=RANKS), capacity), capacity)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes(dtype):
    with jax.enable_x64(dtype == "float64"):
        check_all_routings(make_step(make_mesh(ep=RANKS), 15), 15, dtype)


def test_experts_over_two_axes_without_checks_or_annotations():
    with te.config.stream_annotation(False):
        check_all_routings(make_step(make_mesh(a=2, b=2), 7, ("a", "b"), check_vma=False), 7)


def test_reference_backend():
    with te.config.grouped_gemm_backend("reference"):
        check_all_routings(make_step(make_mesh(ep=RANKS), 7), 7)


@pytest.mark.parametrize("capacity", [None, 7])
def test_ragged_transport_with_a_stand_in_for_the_collective(monkeypatch, capacity):
    """XLA has no ragged_all_to_all on CPU. This one follows its documentation."""

    def ragged_all_to_all(x, result, offsets, sizes, peer_offsets, arriving, *, axis_name):
        me, row = jax.lax.axis_index(axis_name), jnp.arange(len(result))
        everyone = jax.lax.all_gather((x, offsets, sizes, peer_offsets), axis_name)
        for rank, (x, offsets, sizes, peer_offsets) in enumerate(zip(*everyone, strict=True)):
            within = row - peer_offsets[me]
            lands = (within >= 0) & (within < sizes[me]) & (sizes[me] == arriving[rank])
            result = jnp.where(lands[:, None], x[offsets[me] + within], result)
        return result

    def select_ragged(target, call, *_):
        return dataclasses.replace(ep_select.select_planning(target, call), kernel="ragged")

    monkeypatch.setattr(jax.lax, "ragged_all_to_all", ragged_all_to_all)
    monkeypatch.setattr(ep_select, "select_exchange", select_ragged)
    with te.config.stream_annotation(False):
        check_all_routings(make_step(make_mesh(ep=RANKS), capacity), capacity)


def on_ranks(function, *arrays, ranks=RANKS):
    mesh = make_mesh(AxisType.Explicit, ep=ranks)
    arrays = jax.device_put(arrays, jax.NamedSharding(mesh, P("ep")))
    return jax.jit(jax.shard_map(function, mesh=mesh, out_specs=P("ep")))(*arrays)


def test_float8_travels_exactly_and_has_a_gradient():
    x = (np.arange(8 * 3).reshape(8, 3) % 7).astype(jnp.float8_e4m3fn)
    ids = np.array([[0, 7]] * 8)

    def there_and_back(x, ids):
        def doubled(x):
            rows, _, handle = te.ep.dispatch(x, ids, EXPERTS, axis_name="ep")
            assert rows.dtype == x.dtype
            return te.ep.combine(rows, handle)

        y, pull_back = jax.vjp(doubled, x)
        return y, *pull_back(x)

    for result in on_ranks(there_and_back, x, ids):
        assert result.dtype == x.dtype
        np.testing.assert_array_equal(np.float32(result), 2 * np.float32(x))


@pytest.mark.parametrize(("ranks", "tokens", "width"), [(1, 3, 2), (4, 0, 2), (4, 3, 0)])
def test_one_rank_and_empty_arrays(ranks, tokens, width):
    x = np.random.default_rng(0).normal(size=(ranks, 3, 2)).astype(np.float32)

    def there_and_back(x):
        ids = np.tile([1, 6], (tokens, 1))
        rows, _, handle = te.ep.dispatch(x[0, :tokens, :width], ids, EXPERTS, axis_name="ep")
        return jnp.sum(te.ep.combine(jnp.tile(rows, 2), handle) ** 2)[None]

    sums = on_ranks(there_and_back, x, ranks=ranks)
    assert_close(sums.sum(), 8 * np.square(x[:, :tokens, :width], dtype=np.float64).sum())


def test_inside_the_callers_own_compute_on():
    def doubled(x):
        ids = jnp.tile(jnp.array([1, 6]), (len(x), 1))
        return te.ep.combine(*te.ep.dispatch(x, ids, EXPERTS, axis_name="ep")[::2])

    def there_and_back(x):
        y, pull_back = jax.vjp(lambda x: compute_on("gpu_stream:collective", lambda: doubled(x)), x)
        return y, *pull_back(x)

    x = np.arange(24, dtype=np.float32).reshape(8, 3)
    assert_close(on_ranks(there_and_back, x), (2 * x, 2 * x))


def test_nan_stays_in_its_token():
    x = np.ones((8, 3), np.float32)
    x[3] = np.nan

    def there_and_back(x, ids):
        return te.ep.combine(*te.ep.dispatch(x, ids, EXPERTS, axis_name="ep", capacity=7)[::2])

    np.testing.assert_array_equal(on_ranks(there_and_back, x, np.arange(8)[:, None] % 4), x)


X, IDS = np.ones((2, 3), np.float32), np.zeros((2, 1), np.int32)


def dispatch(x=X, ids=IDS, num_experts=EXPERTS, axis_name="ep", **options):
    return te.ep.dispatch(x, ids, num_experts, axis_name=axis_name, **options)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: dispatch(num_experts=6), ValueError, "multiple of the 4 ranks .*'ep'; got 6"),
        (lambda: dispatch(axis_name="x"), ValueError, r"axis_name .*\['ep'\]; got 'x'"),
        (lambda: dispatch(capacity=0), ValueError, "capacity must be"),
        (lambda: dispatch(capacity=2.0), TypeError, "capacity must be"),
        (lambda: dispatch(capacity=2**30 + 1), ValueError, "capacity must be"),
        (lambda: dispatch(x=IDS), TypeError, "x must be floating-point"),
        (lambda: dispatch(x=X.astype(jnp.float4_e2m1fn)), TypeError, "8 bits or more"),
        (lambda: dispatch(x=X[0]), ValueError, r"x must have shape \[T, H\]"),
        (lambda: dispatch(ids=IDS[:1]), ValueError, "expert_ids must have shape"),
        (
            lambda: dispatch(jnp.ones((2**29, 1)), jnp.ones((2**29, 1), int)),
            ValueError,
            "all ranks",
        ),
        (lambda: te.ep.combine(X, dispatch()[2]), ValueError, "rows .* with capacity=8"),
        (lambda: te.ep.combine(*dispatch()[::2], X), ValueError, "weights .* T=2, k=1"),
        (lambda: te.ep.combine(X, None), TypeError, "handle must come from dispatch"),
    ],
)
def test_misuse_is_refused_at_trace_time(misuse, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(jax.shard_map(misuse, mesh=make_mesh(ep=RANKS), in_specs=(), out_specs=P()))


def test_dispatch_outside_shard_map_is_refused():
    with pytest.raises(ValueError, match="enclosing shard_map"):
        dispatch()
