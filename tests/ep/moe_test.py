"""`moe(parallel=...)` on several devices of one process, against the layer on one device."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.ep import layers
from tests.ep.layers import CONFIG, Model, make_mesh
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("on_cpu")

EVERYTHING = dataclasses.replace(
    CONFIG,
    use_expert_bias=True,
    use_selection_bias=True,
    shared_expert_size=8,
    use_shared_gate=True,
)
OVERFLOWING = te.ExpertParallel(capacity_factor=1.0)


@functools.cache
def on_one_device(model):
    return jax.device_get(model.step()(*model.inputs()))


def check(model, mesh, parallel):
    inputs = model.inputs()
    inputs = jax.device_put(inputs, layers.shardings(inputs, mesh, parallel))
    with jax.set_mesh(mesh):
        results = model.step(parallel)(*inputs)
    assert_close(results, on_one_device(model), "float32")
    gradients, primals = jax.tree.leaves(results[2]), jax.tree.leaves(inputs[:2])
    for gradient, primal in zip(gradients, primals, strict=True):
        assert gradient.sharding.is_equivalent_to(primal.sharding, primal.ndim)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_data_and_fsdp_axes_with_every_kind_of_parameter(axis_type):
    # Tokens are split over one of the FSDP axes and copied over the other.
    parallel = te.ExpertParallel(data_axes=("a",), fsdp_axes=("b", "a"), capacity_factor=0.7)
    check(Model(EVERYTHING), make_mesh(axis_type, a=2, b=2, ep=2), parallel)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"capacity_factor": 0.3}),
        (8, {"capacity_factor": 0.01}),
        (4, {"capacity_factor": 1.0, "chunks": 5}),
        (4, {"capacity_factor": None, "overflow": "drop"}),
    ],
)
def test_ranks_capacities_and_chunks(ranks, options):
    check(Model(), make_mesh(spare=8 // ranks, ep=ranks), te.ExpertParallel(**options))


def test_no_tokens():
    model = Model(tokens=(0,))
    with jax.set_mesh(make_mesh(ep=4)):
        y, *rest = model.step(OVERFLOWING)(*model.inputs())
    assert y.shape == (0, CONFIG.hidden_size)
    assert not any(map(np.any, jax.tree.leaves(rest)))


def test_weighted_input():
    check(Model(dataclasses.replace(CONFIG, weight_input=True)), make_mesh(ep=4), OVERFLOWING)


def test_own_activation_with_a_parameter():
    x, (params,), mask, _ = Model().inputs()

    def loss(parallel, slope, params):
        config = dataclasses.replace(CONFIG, activation=lambda h: jnp.tanh(slope * h[:, ::2]))
        return jnp.sum(te.moe(x, params, config, mask=mask, parallel=parallel)[0] ** 2)

    gradient = jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)
    expected = jax.device_get(gradient(None, 0.7, params))
    with jax.set_mesh(make_mesh(ep=4)):
        assert_close(gradient(OVERFLOWING, 0.7, params), expected)


def test_scan_remat_and_vmap_with_inputs_sharded_otherwise():
    x, stack, mask, _ = Model(depth=2).inputs()
    x = np.nan_to_num(np.stack([x, -x]))
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *stack)

    def loss(parallel, x, stack):
        @jax.checkpoint
        def layer(x, params):
            return x + te.moe(x, params, CONFIG, mask=mask, parallel=parallel)[0], None

        return jnp.sum(jax.vmap(lambda x: jax.lax.scan(layer, x, stack)[0])(x) ** 2)

    gradient = jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)
    expected = jax.device_get(gradient(None, x, stack))
    with jax.set_mesh(make_mesh(AxisType.Explicit, ep=4)):
        x = jax.device_put(x, P(None, None, None, "ep"))
        assert_close(gradient(OVERFLOWING, x, stack), expected)


def test_without_jit_and_inside_a_shard_map_over_another_axis():
    x, (params,), mask, _ = Model().inputs()
    expected = on_one_device(Model())[0]

    def layer(x, mask):
        return te.moe(x, params, CONFIG, mask=mask, parallel=OVERFLOWING)[0]

    with jax.set_mesh(make_mesh(stage=2, ep=4)):
        assert_close(layer(x, mask), expected)
        staged = jax.shard_map(
            layer, in_specs=P("stage"), out_specs=P("stage"), axis_names={"stage"}
        )
        assert_close(jax.jit(staged)(x, mask), expected)


def test_drop_keeps_the_first_slots_and_counts_the_rest():
    model, capacity = Model(tokens=(100,)), 55  # In binary, 1.1 * 50 is above 55.
    x, (params,), mask, dy = model.inputs()
    x = np.nan_to_num(x)

    @jax.jit
    def with_slots_removed(x, params):
        logits = jnp.dot(x, params.router) + params.router_bias
        routing = te.route(logits, CONFIG.router, mask=mask)
        owners = routing.expert_ids.reshape(-1, 1) // 2 == jnp.arange(4)
        late = (owners & (owners.cumsum(0) > capacity)).any(1).reshape(-1, 2)
        ids = jnp.where(late, -1, routing.expert_ids)
        return te.experts(x, ids, routing.weights, params.experts), late.sum()

    def dropping(x, params):
        parallel = te.ExpertParallel(capacity_factor=1.1, overflow="drop")
        y, stats = te.moe(x, params, CONFIG, mask=mask, parallel=parallel)
        return y, stats.dropped

    def with_gradients(layer, *inputs):
        y, pull_back, dropped = jax.vjp(layer, *inputs, has_aux=True)
        return y, pull_back(dy), dropped

    run = jax.jit(with_gradients, static_argnums=0)
    expected = jax.device_get(run(with_slots_removed, x, params))
    assert expected[2] > 10
    with jax.set_mesh(make_mesh(ep=4)):
        first, second = run(dropping, x, params), run(dropping, x, params)
    assert_close(first, expected, "float32")
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_no_buffer_grows_with_the_ranks_when_dropping():
    def largest_buffer(ranks, overflow):
        config = dataclasses.replace(CONFIG, num_experts=2 * ranks, hidden_size=7001)
        params = jax.eval_shape(lambda: te.init_moe(jax.random.key(0), config))
        x = jax.ShapeDtypeStruct((ranks * 512, 7001), jnp.float32)
        parallel = te.ExpertParallel(overflow=overflow)
        loss = jax.grad(lambda *a: te.moe(*a, config, parallel=parallel)[0].sum(), (0, 1))
        mesh = jax.sharding.AbstractMesh((ranks,), ("ep",), (AxisType.Auto,))
        with jax.sharding.use_abstract_mesh(mesh):
            text = jax.jit(loss).trace(x, params).lower(lowering_platforms=("cpu",)).as_text()
        rows = {int(rows) for rows in re.findall(r"custom_call .*tensor<(\d+)x7001x", text)}
        return max(rows)

    assert largest_buffer(8, "drop") == largest_buffer(256, "drop") == 2 * 512 * 2
    assert largest_buffer(256, "rounds") == 256 * 512


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis": "x"}, ValueError, r"axis 'x', but the mesh has only \['data', 'ep'\]"),
        ({"fsdp_axes": ("x",)}, ValueError, "axis 'x', but the mesh has only"),
        ({"axis": "data"}, ValueError, "num_experts must be a multiple of the 3 ranks"),
        ({"fsdp_axes": ("data",)}, ValueError, "hidden_size .* 3 devices .* got 32"),
        ({"data_axes": ("ep",)}, ValueError, "data_axes must differ"),
        ({"data_axes": 1}, TypeError, "data_axes must be a tuple"),
        ({"axis": 1}, TypeError, "axis must be a tuple"),
        ({"capacity_factor": 0}, ValueError, "capacity_factor must be positive"),
        ({"capacity_factor": float("nan")}, ValueError, "capacity_factor must be positive"),
        ({"capacity_factor": float("inf")}, ValueError, "capacity_factor must be positive"),
        ({"capacity_factor": "2"}, TypeError, "capacity_factor must be a number"),
        ({"overflow": "trap"}, ValueError, "overflow must be"),
        ({"chunks": 0}, ValueError, "chunks must be"),
    ],
)
def test_misuse_is_refused_at_trace_time(options, error, message):
    with jax.set_mesh(make_mesh(data=3, ep=2)), pytest.raises(error, match=message):
        Model().step(te.ExpertParallel(**options)).trace(*Model().inputs())


def test_a_missing_mesh_and_an_enclosing_shard_map_are_refused():
    def layer():
        return Model().step(OVERFLOWING)(*Model().inputs())

    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        layer()
    with pytest.raises(ValueError, match="enclosing shard_map"):
        jax.eval_shape(jax.shard_map(layer, mesh=make_mesh(ep=2), in_specs=(), out_specs=P()))
