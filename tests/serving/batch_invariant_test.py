"""With `batch_invariant`, a token's output has the same bits in any batch."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import te_jax as te
from tests.layer.cases import each, normal, random_params
from tests.support import assert_close

CONFIG = te.MoEConfig(
    num_experts=8,
    hidden_size=96,
    expert_size=64,
    router=te.RouterConfig(top_k=4),
    separate_gate=True,
    use_expert_bias=True,
    use_router_bias=True,
    shared_expert_size=64,
    use_shared_gate=True,
)


@pytest.fixture(autouse=True)
def invariant():
    with te.config.batch_invariant(True):
        yield


@functools.partial(jax.jit, static_argnames=["config", "parallel", "trains"])
def outputs(x, params, ids, config, parallel=None, trains=False):
    """y and the routing weights. A step of training also returns x's gradient."""

    def layer(x):
        y, stats = te.moe(x, params, config, parallel=parallel, expert_ids=ids, return_routing=True)
        return y, stats.routing.weights

    if not trains:
        return layer(x)
    results, pull_back = jax.vjp(layer, x)
    return *results, pull_back(results)


def check(config, sizes, dtype="bfloat16", format=None, replays=False, parallel=None):
    """Each smaller batch, of tokens from all over the largest, against a training step on that."""
    params = jax.tree.map(lambda leaf: leaf / 3, random_params(config))
    params = te.quantize_experts(params, config, format=format) if format else params
    rng = np.random.default_rng(0)
    x = normal(sizes[-1], config.hidden_size, dtype=dtype)
    ids = rng.integers(0, config.num_experts, (len(x), config.router.top_k), np.int32)

    def run(tokens, trains=False):
        given = ids[tokens] if replays else None
        return jax.device_get(outputs(x[tokens], params, given, config, parallel, trains)[:2])

    whole = run(slice(None), trains=True)
    assert np.isfinite(np.float32(whole[0])).all()
    for size in sizes[:-1]:
        tokens = rng.permutation(len(x))[:size]
        for actual, expected in zip(run(tokens), whole, strict=True):
            np.testing.assert_array_equal(actual, expected[tokens], f"{size} tokens")
    with te.config.batch_invariant(False):
        assert_close(whole, run(slice(None)), tolerance=0.03 if format == "fp8" else 0.01)


@each(
    float32={"dtype": "float32"},
    fp8={"format": "fp8", "replays": True},
    mxfp4={"format": "mxfp4", "dtype": "float16"},
)
def test_on_a_cpu(case, on_cpu):
    check(CONFIG, [1, 7, 90], **case)


@each(
    rounds=te.ExpertParallel(axis=("ep", "tp"), capacity_factor=0.3, chunks=2),
    replicated=te.ExpertParallel(replicated_tokens=True, tensor_axes="tp"),
    sequence=te.ExpertParallel(axis=None, data_axes=("ep", "tp"), tensor_axes=("ep", "tp")),
)
def test_on_a_mesh(case, on_cpu):
    with jax.set_mesh(
        jax.make_mesh((2, 2), ("ep", "tp"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    ):
        check(CONFIG, [1, 6, 48], "float32", parallel=case)


@pytest.mark.gpu
@each(
    bfloat16={},
    float16={"dtype": "float16", "replays": True},
    float32={"dtype": "float32"},
    fp8={"format": "fp8"},
    mxfp4={"format": "mxfp4"},
    int4={"format": "int4"},
)
def test_on_a_gpu_across_the_sizes_at_which_kernels_change(case):
    """An expert has 0 to 2,048 rows, which takes the tiles through all their heights."""
    config = dataclasses.replace(CONFIG, num_experts=32, hidden_size=1024, expert_size=384)
    check(config, [1, 9, 100, 600, 2100, 16384], **case)


@pytest.mark.gpu
def test_on_a_gpu_with_expert_parallelism():
    with jax.set_mesh(jax.make_mesh((1,), ("ep",), (AxisType.Auto,))):
        check(CONFIG, [1, 50, 3000], parallel=te.ExpertParallel(capacity_factor=0.3))


def test_what_cannot_be_invariant_is_refused(on_cpu):
    x, params = normal(4, CONFIG.hidden_size), random_params(CONFIG)
    refusal = pytest.raises(RuntimeError, match="batch_invariant is on, but the reference backend")
    with te.config.grouped_gemm_backend("reference"), refusal:
        te.moe(x, params, CONFIG)
    mesh = jax.make_mesh((2,), ("ep",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh), pytest.raises(ValueError, match='refuses overflow="drop"'):
        te.moe(x, params, CONFIG, parallel=te.ExpertParallel(overflow="drop"))
