"""Every kind of mesh gives one device's values and gradients."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.ep import hlo
from tests.ep.layers import Model, make_mesh
from tests.meshes.cases import CONFIG, MESHES, MODEL, either_axis_type, on_one_device, placed
from tests.support import assert_close


@either_axis_type
@pytest.mark.parametrize("name", MESHES)
def test_a_mesh_gives_one_devices_results_split_as_its_inputs(name, axis_type):
    sizes, parallel = MESHES[name]
    mesh = make_mesh(axis_type, **sizes)
    inputs = placed(MODEL.inputs(), mesh, parallel)
    with jax.set_mesh(mesh):
        y, _, gradients = results = MODEL.step(parallel)(*inputs)
    assert_close(results, on_one_device(MODEL), "float32")
    sources = jax.tree.leaves((inputs[0], inputs[:2]))
    for made, given in zip(jax.tree.leaves((y, gradients)), sources, strict=True):
        assert made.sharding.is_equivalent_to(given.sharding, given.ndim)


@pytest.mark.parametrize(
    ("tokens", "axis_type"),
    [((1, 1), AxisType.Explicit), ((3, 7), AxisType.Auto), ((1, 6), AxisType.Explicit)],
)
def test_any_number_of_tokens_works(tokens, axis_type):
    sizes, parallel = MESHES["sequence"]
    model = Model(CONFIG, tokens=tokens)
    with jax.set_mesh(make_mesh(axis_type, **sizes)):
        results = model.step(parallel)(*model.inputs())
    assert_close(results, on_one_device(model), "float32")


def test_experts_takes_a_token_with_no_leading_axis():
    x, (params,), *_ = MODEL.inputs()
    arguments = np.nan_to_num(x[0, 1]), np.int32([6, 1]), np.float32([0.5, 2]), params.experts
    expected = jax.device_get(te.experts(*arguments))
    sizes, parallel = MESHES["tensor"]
    with jax.set_mesh(make_mesh(**sizes)):
        assert_close(te.experts(*arguments, parallel=parallel), expected, "float32")


@pytest.mark.parametrize("name", ["tensor", "sequence"])
def test_tensor_ranks_count_a_dropped_slot_once(name):
    sizes, parallel = MESHES[name]
    parallel = dataclasses.replace(parallel, overflow="drop", capacity_factor=0.5)
    x, (params,), *_ = MODEL.inputs()
    ids = np.broadcast_to(np.int32([0, 1]), (*x.shape[:-1], 2))
    with jax.set_mesh(make_mesh(**sizes)):
        _, stats = te.moe(np.nan_to_num(x), params, CONFIG, parallel=parallel, expert_ids=ids)
    # One of two ranks is sent every slot, and has room for half of its own half.
    assert stats.dropped == ids.size * 3 // 4


def test_quantized_weights_split_along_their_blocks():
    config = dataclasses.replace(CONFIG, expert_size=256, shared_expert_size=256)
    x, (params,), *_ = Model(config).inputs()

    def quantized(experts):
        wi, wo = jax.tree.map(te.quantize, (experts.wi, experts.wo))
        return dataclasses.replace(experts, wi=wi, wo=wo)

    x = jnp.nan_to_num(x).astype(jnp.bfloat16)
    params = dataclasses.replace(
        params, experts=quantized(params.experts), shared=quantized(params.shared)
    )
    expected = jax.device_get(te.moe(x, params, config)[0])
    sizes, parallel = MESHES["tensor"]
    with jax.set_mesh(make_mesh(AxisType.Explicit, **sizes)):
        params = jax.device_put(params, te.param_specs(params, parallel))
        assert params.experts.wo.to_blocks()[1].addressable_shards[0].data.shape == (4, 1, 1)
        y, _ = te.moe(np.asarray(x), params, config, parallel=parallel)
    assert_close(y, expected, "bfloat16")


@pytest.mark.parametrize("parallel", [None, te.ExpertParallel(data_axes="data")])
def test_reduced_weights_get_unreduced_gradients_with_no_sum(parallel):
    x, (params,), mask, _ = MODEL.inputs()

    def loss(params, x, mask, parallel=parallel):
        return jnp.sum(te.moe(x, params, CONFIG, mask=mask, parallel=parallel)[0] ** 2)

    expected = jax.device_get(jax.jit(jax.grad(lambda p: loss(p, x, mask, None)))(params))
    with jax.set_mesh(make_mesh(AxisType.Explicit, data=2, ep=2 if parallel else 1)):
        specs = te.param_specs(params, parallel or te.ExpertParallel(axis=None))
        reduced = jax.tree.map(lambda spec: spec.update(reduced={"data"}), specs)
        tokens = P(("data", "ep") if parallel else "data")
        arguments = jax.device_put((params, x, mask), (reduced, tokens, tokens))
        compiled = jax.jit(jax.grad(loss)).lower(*arguments).compile()
        gradients = compiled(*arguments)
        assert {g.sharding.spec.unreduced for g in jax.tree.leaves(gradients)} == {
            frozenset({"data"})
        }
        assert_close(jax.jit(lambda g: jax.reshard(g, specs))(gradients), expected, "float32")
    sums = [c for c in hlo.Module(compiled.as_text()).collectives() if c.collective == "all-reduce"]
    # The router and the shared expert are still summed over "ep", but have no E axis.
    assert not [shape for c in sums for _, shape in c.arrays if len(shape) == 3]
