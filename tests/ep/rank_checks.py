"""What each process of //tests:multi_process_ep checks. `exchange` is the transport's opcode."""

import collections
import dataclasses
import functools
import os
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from te_jax.hf import load_moe, save_moe
from tests.ep import hlo, layers
from tests.ep.layers import Model

TWO_LAYERS = Model(depth=2, tokens=(8, 12))


def make_mesh(axis_type=AxisType.Auto, **sizes):
    return layers.make_mesh(axis_type, devices=jax.devices(), **sizes)


@functools.cache
def on_one_device(model):
    return jax.device_get(model.step()(*model.inputs()))


def compare_with_one_device(model, mesh, parallel, **options):
    """Checks the result, the statistics and every gradient. Returns the compiled collectives."""
    expected, inputs = on_one_device(model), model.inputs()
    print("  ran on one device")
    inputs = jax.tree.map(layers.place, inputs, layers.shardings(inputs, mesh, parallel))
    with jax.set_mesh(mesh):
        lowered = model.step(parallel, **options).lower(*inputs)
    print("  lowered")
    step = lowered.compile()
    print("  compiled")
    is_tf32 = model.dtype == "float32" and jax.default_backend() == "gpu"
    layers.assert_shards_close(step(*inputs), expected, "tf32" if is_tf32 else model.dtype)
    collectives = collections.defaultdict(list)
    for instruction in hlo.Module(step.as_text()).collectives():
        collectives[instruction.collective].append(instruction)
    return collectives


def assert_only_counts_and_router_are_shared(collectives, exchange):
    """Tokens and experts are neither gathered nor summed over ranks."""
    assert set(collectives) == {exchange, "all-gather", "all-reduce"}, set(collectives)
    assert {dtype for op in collectives["all-gather"] for dtype, _ in op.arrays} == {"s32"}
    assert max(op.largest for op in collectives["all-gather"]) == 4 * 4 * 2
    sums = sum(np.prod(shape) for op in collectives["all-reduce"] for _, shape in op.arrays)
    router = layers.CONFIG.hidden_size * layers.CONFIG.num_experts
    assert sums <= 1.2 * router * len(collectives["all-gather"]), sums


def three_rounds_on_1x4(exchange):
    mesh = make_mesh(data=1, ep=4)
    parallel = te.ExpertParallel(capacity_factor=1.25)
    capacity = 1.25 * np.prod(TWO_LAYERS.tokens) / 4 * 2
    for stats in on_one_device(TWO_LAYERS)[1]:
        assert -(-stats.counts[:2].sum() // capacity) == 3, stats.counts
    collectives = compare_with_one_device(TWO_LAYERS, mesh, parallel)
    assert_only_counts_and_router_are_shared(collectives, exchange)
    # A layer moves tokens and their slots out, results back, and the three gradients. At this
    # capacity the padded transport has each again in its loop of further passes.
    assert len(collectives[exchange]) == 2 * 6 * (2 if exchange == "all-to-all" else 1)
    assert len(collectives["all-gather"]) == 2


def fsdp_and_chunks_on_2x2(exchange):
    mesh = make_mesh(AxisType.Explicit, data=2, ep=2)
    parallel = te.ExpertParallel(data_axes=("data",), fsdp_axes=("data",), chunks=2)
    collectives = compare_with_one_device(TWO_LAYERS, mesh, parallel)
    assert set(collectives) == {exchange, "all-gather", "all-reduce", "reduce-scatter"}
    assert len(collectives[exchange]) == 2 * 2 * 6
    # Each weight is gathered once, for both chunks and both passes.
    config = TWO_LAYERS.config
    local_wi = config.num_experts // 2 * config.hidden_size * 2 * config.expert_size
    gathered = [shape for op in collectives["all-gather"] for t, shape in op.arrays if t == "f32"]
    assert len(collectives["all-gather"]) <= 2 * (2 + 2)
    assert max(map(np.prod, gathered)) <= 2 * 1.5 * local_wi


def tensor_by_expert_on_2x2(exchange):
    config = dataclasses.replace(
        layers.CONFIG, separate_gate=True, use_expert_bias=True, shared_expert_size=32
    )
    model, mesh = Model(config, dtype="bfloat16"), make_mesh(ep=2, tp=2)
    collectives = compare_with_one_device(model, mesh, te.ExpertParallel(tensor_axes="tp"))
    assert set(collectives) == {exchange, "all-gather", "all-reduce"}
    assert {dtype for op in collectives["all-gather"] for dtype, _ in op.arrays} == {"s32"}


def remat_on_an_expert_axis_alone(exchange):
    model = Model(dtype="bfloat16", tokens=(96,))
    collectives = compare_with_one_device(
        model, make_mesh(ep=4), te.ExpertParallel(), wrap=layers.remat
    )
    assert_only_counts_and_router_are_shared(collectives, exchange)
    # The backward pass sends the tokens again, under the plan that it saved.
    assert len(collectives[exchange]) == 6 + 2
    assert len(collectives["all-gather"]) == 1


def everything_to_one_expert(_):
    """Two ranks send 8 tokens each to expert 0, with room for 8 and with the default."""
    mesh = make_mesh(data=2, ep=2)
    x = np.arange(1, 1 + 16 * 8, dtype=np.float32).reshape(16, 8)

    def there_and_back(capacity, x, weights):
        ids = np.zeros((8, 1), np.int32)
        rows, sizes, handle = te.ep.dispatch(x, ids, 4, axis_name="ep", capacity=capacity)
        return te.ep.combine(rows, handle, weights), (
            sizes,
            handle.needed[None],
            handle.dropped[None],
        )

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    def step(x, weights):
        results = []
        for capacity in 8, None:
            function = functools.partial(there_and_back, capacity)
            y, pull_back, counts = jax.vjp(function, x, weights, has_aux=True)
            results.append((y, pull_back(x), counts))
        return results

    def run(*arrays):
        return step(*(layers.place(array, jax.NamedSharding(mesh, P("ep"))) for array in arrays))

    weights = np.full((16, 1), 2, np.float32)
    jax.block_until_ready(run(x * np.nan, weights * np.nan))  # Dirties the buffers.
    expected = []
    for kept in 8, 16:
        live = x * (np.arange(16) < kept)[:, None]
        gradients = 2 * live, (live * live).sum(1, keepdims=True)
        counts = np.array([kept, 0, 0, 0]), np.array([16, 0]), np.array([16 - kept, 0])
        expected.append((2 * live, gradients, counts))
    layers.assert_shards_close(run(x, weights), expected, "float32")


def tokens_as_fp8(_):
    config = dataclasses.replace(layers.CONFIG, hidden_size=256, quantization="fp8")
    inputs = Model(config, dtype="bfloat16").inputs()

    @functools.partial(jax.jit, static_argnums=0)
    def forward(parallel, x, layers, mask, _):
        return te.moe(x, layers[0], config, mask=mask, parallel=parallel)[0]

    expected = jax.device_get(forward(None, *inputs))
    mesh, parallel = make_mesh(ep=4), te.ExpertParallel()
    inputs = jax.tree.map(layers.place, inputs, layers.shardings(inputs, mesh, parallel))
    with jax.set_mesh(mesh):
        layers.assert_shards_close(forward(parallel, *inputs), expected, "bfloat16")


def a_checkpoint_onto_2x2_and_back(_):
    source = pathlib.Path(__file__).parents[1] / "hf/checkpoints/deepseek_v3"
    parallel = te.ExpertParallel(data_axes=("dp",), fsdp_axes=("dp",))
    _, whole = jax.device_get(load_moe(source, 1))
    with tempfile.TemporaryDirectory() as folder, jax.set_mesh(layers.make_mesh(dp=2, ep=2)):
        _, params = load_moe(source, 1, parallel=parallel)
        for leaf, expected in zip(jax.tree.leaves(params), jax.tree.leaves(whole), strict=True):
            (shard,) = leaf.addressable_shards
            np.testing.assert_array_equal(shard.data, expected[shard.index])
        save_moe(folder, source, {1: jax.tree.map(jnp.negative, params)})
        is_first = jax.process_index() == 0
        assert bool(os.listdir(folder)) == is_first
        if is_first:
            saved = jax.tree.map(np.negative, jax.device_get(load_moe(folder, 1)[1]))
            jax.tree.map(np.testing.assert_array_equal, saved, whole)
        with pytest.raises(FileExistsError if is_first else RuntimeError):
            save_moe(folder, source, {1: params})


CHECKS = (
    three_rounds_on_1x4,
    fsdp_and_chunks_on_2x2,
    tensor_by_expert_on_2x2,
    remat_on_an_expert_axis_alone,
    everything_to_one_expert,
    tokens_as_fp8,
    a_checkpoint_onto_2x2_and_back,
)
