"""The te_ep_* kernels of the default platform, one rank at a time, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_jax._src.ep import reference as ep_reference
from te_jax._src.ep.ffi import Kernels
from te_jax._src.ep.layout import Layout
from tests.support import assert_close

pytestmark = pytest.mark.memcheck

kernels = Kernels("v2" if jax.default_backend() == "gpu" else "cpu", annotate=False)
INT32 = np.iinfo(np.int32)


def make_layout(ranks, tokens, top_k, capacity, drops):
    sizes = {"ranks": ranks, "experts_per_rank": 3, "tokens": tokens, "top_k": top_k}
    return Layout(axis_name="ep", capacity=capacity, drops=drops, **sizes)


def hostile_ids(rng, layout):
    """[ranks, T, k]: skewed, often repeated within a token, and a tenth of them unused."""
    experts = layout.ranks * layout.experts_per_rank
    shape = (layout.ranks, layout.tokens, layout.top_k)
    share = rng.lognormal(0, 1, experts)
    ids = rng.choice(experts, shape, p=share / share.sum())
    unused = rng.choice([-1, experts, INT32.min, INT32.max], shape)
    return np.where(rng.random(shape) < 0.1, unused, ids).astype(np.int32)


def plan_all_ranks(implementation, ids, layout):
    def plan(ids):
        own = jax.lax.map(lambda ids: implementation.count(ids, layout), ids)
        each = ids, own, jnp.arange(layout.ranks, dtype=jnp.int32)
        return jax.lax.map(lambda a: implementation.plan(*a[:2], own.sum(2), a[2], layout), each)

    return jax.device_get(jax.jit(plan)(ids))


@pytest.mark.parametrize(
    "layout",
    [
        make_layout(1, 1, 1, 1, drops=False),
        make_layout(4, 2500, 3, 12_000, drops=False),
        make_layout(4, 1025, 8, 6000, drops=True),
        make_layout(2, 70_000, 2, 200_000, drops=True),
        make_layout(37, 33, 2, 50, drops=True),
        make_layout(5, 40, 64, 7, drops=False),
    ],
    ids=lambda layout: f"{layout.ranks}x{layout.tokens}x{layout.top_k}",
)
def test_plan_equals_the_reference_and_ranks_agree(layout):
    ids = hostile_ids(np.random.default_rng(0), layout)
    plans = plan_all_ranks(kernels, ids, layout)
    jax.tree.map(np.testing.assert_array_equal, plans, plan_all_ranks(ep_reference, ids, layout))

    rows, sent, received, *_ = plans
    np.testing.assert_array_equal(sent[:, ::-1], received.transpose(2, 1, 0))
    assert (sent[:, 0] + sent[:, 1]).max() <= layout.send_rows
    assert (received[:, 0] + received[:, 1]).max() <= layout.receive_rows
    for rank_rows, (offsets, sizes, _) in zip(rows, sent, strict=True):
        segments = np.concatenate(list(map(np.arange, offsets, offsets + sizes)))
        np.testing.assert_array_equal(np.sort(rank_rows[rank_rows >= 0]), segments)


def test_plan_stays_inside_its_buffers_whatever_the_loads():
    layout, rng = make_layout(4, 9, 2, 20, drops=True), np.random.default_rng(0)
    plan = jax.jit(lambda *operands: kernels.plan(*operands, layout))
    for rank in (-1, 2, INT32.max):
        loads = rng.choice([INT32.min, -1, 3, INT32.max], (4, 4, 2)).astype(np.int32)
        ids = hostile_ids(rng, layout)[0]
        _, _, received, sizes, *_ = plan(ids, loads, loads, np.int32(rank))
        assert 0 <= sizes.min() <= sizes.max() <= layout.tokens
        assert (received[0] + received[1]).max() <= layout.receive_rows


def scattered_rows(rng, tokens, copies, rows):
    """[tokens, copies]: distinct rows, and indices out of range on both sides."""
    targets = rng.permutation(tokens * copies) - 3
    assert targets.max() >= rows
    return targets.reshape(tokens, copies).astype(np.int32)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [("float8_e4m3fn", 7), ("bfloat16", 133), ("int32", 131), ("bfloat16", 1048), ("float32", 512)],
)
def test_pack_copies_rows_of_any_byte_width(dtype, width):
    rng = np.random.default_rng(0)
    x, into = (rng.normal(0, 50, (rows, width)).astype(jnp.dtype(dtype)) for rows in (21, 50))
    targets = scattered_rows(rng, 21, 3, 50)
    sources = rng.integers(-1, 21, 21, np.int32)

    def pack(implementation):
        return jax.jit(
            lambda: (
                implementation.pack(jnp.asarray(x), targets, 50),
                implementation.pack(
                    jnp.asarray(x), targets, 50, sources=sources, into=jnp.asarray(into)
                ),
            )
        )()

    for actual, expected in zip(pack(kernels), pack(ep_reference), strict=True):
        assert np.asarray(actual).tobytes() == np.asarray(expected).tobytes()


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 264), ("float32", 5)])
def test_unpack_sums_the_named_rows_and_reads_no_other(dtype, width):
    rng = np.random.default_rng(0)
    rows = scattered_rows(rng, 21, 8, 160)
    rows[5] = -1
    packed = rng.normal(size=(160, width)).astype(jnp.dtype(dtype))
    packed[np.setdiff1d(np.arange(160), rows)] = np.nan
    expected = jax.jit(ep_reference.unpack)(packed.astype(np.float32), rows)
    assert_close(jax.jit(kernels.unpack)(packed, rows), expected)


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements():
    rows, width = 310_000, 7168
    x = jax.random.normal(jax.random.key(0), (2, width), jnp.bfloat16)
    targets = np.array([[0, rows - 1], [-1, rows - 2]], np.int32)
    y = jax.jit(lambda x: kernels.unpack(kernels.pack(x, targets, rows), targets))(x)
    np.testing.assert_array_equal(y, x * jnp.array([[2], [1]], x.dtype))
