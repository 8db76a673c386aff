"""Pipeline stages, each with its own weights, on a mesh axis of their own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.ep import hlo
from tests.ep.layers import make_mesh
from tests.meshes.cases import CONFIG, MODEL, either_axis_type
from tests.support import assert_close

STAGES = 2
IS_OLDEST_JAX = jax.__version_info__ < (0, 11)
PARALLEL = te.ExpertParallel(data_axes="tp", tensor_axes="tp", capacity_factor=0.3)


def stacked_inputs():
    x, (params,), *_ = MODEL.inputs()
    return jax.tree.map(lambda a: np.stack([a, 0.5 * a[::-1]]), (np.nan_to_num(x), params))


def stage(parallel, x, params):
    y, stats = te.moe(x, params, CONFIG, parallel=parallel)
    return y, stats.balance_loss


def with_gradients(stages):
    def loss(x, params):
        y, losses = stages(x, params)
        return jnp.sum(y**2) + losses.sum(), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


@functools.cache
def expected():
    with jax.default_device(jax.devices("cpu")[0]):
        stages = with_gradients(lambda *xs: jax.lax.map(lambda xs: stage(None, *xs), xs))
        return jax.device_get(stages(*stacked_inputs()))


def in_shard_map(function, _):
    def local(*arrays):
        results = function(*jax.tree.map(lambda a: a[0], arrays))
        return jax.tree.map(lambda a: a[None], results)

    return jax.shard_map(local, in_specs=P("stage"), out_specs=P("stage"), axis_names={"stage"})


def in_vmap(function, axis_type):
    return jax.vmap(function, spmd_axis_name="stage" if axis_type == AxisType.Auto else None)


@either_axis_type
@pytest.mark.parametrize(
    ("parallel", "over_stages"), [(PARALLEL, in_shard_map), (PARALLEL, in_vmap), (None, in_vmap)]
)
def test_each_stage_keeps_its_weights_and_gives_one_devices_results(
    parallel, over_stages, axis_type
):
    x, params = stacked_inputs()
    wanted = expected()
    with jax.set_mesh(make_mesh(axis_type, stage=STAGES, ep=2, tp=2)):
        specs = te.param_specs(params, parallel or te.ExpertParallel(axis=None))
        specs = jax.tree.map(lambda spec: P("stage", *spec[1:]), specs)
        inputs = jax.device_put((x, params), (P("stage", "ep"), specs))
        step = with_gradients(over_stages(functools.partial(stage, parallel), axis_type))
        compiled = step.lower(*inputs).compile()
        assert_close(compiled(*inputs), wanted, "float32")
    if (over_stages, axis_type) == (in_shard_map, AxisType.Explicit) and IS_OLDEST_JAX:
        pytest.xfail("JAX 0.10's shard_map over one Explicit axis gathers over the others")
    gathers = [c for c in hlo.Module(compiled.as_text()).collectives() if "gather" in c.collective]
    widths = {size for op in gathers for t, shape in op.arrays if t == "f32" for size in shape}
    assert not widths & {CONFIG.expert_size, CONFIG.expert_size // 2}


@either_axis_type
def test_the_gradient_may_stand_inside_the_vmap(axis_type):
    x, params = stacked_inputs()
    wanted = expected()
    with jax.set_mesh(make_mesh(axis_type, stage=STAGES, ep=2, tp=2)):
        step = in_vmap(with_gradients(functools.partial(stage, PARALLEL)), axis_type)
        assert_close(jax.jit(step)(*jax.device_put((x, params), P("stage"))), wanted, "float32")


def test_a_device_may_hold_two_stages():
    inputs, wanted = (
        jax.tree.map(lambda a: np.concatenate([a, a]), tree)
        for tree in (stacked_inputs(), expected())
    )
    stages = in_vmap(functools.partial(stage, PARALLEL), AxisType.Auto)
    with jax.set_mesh(make_mesh(stage=STAGES, ep=2, tp=2)):
        assert_close(with_gradients(stages)(*inputs), wanted, "float32")


@either_axis_type
def test_a_devices_examples_that_share_weights_are_one_call(axis_type):
    x, (params,), *_ = MODEL.inputs()
    x = np.nan_to_num(x)

    def step(parallel, axis=None):
        layer = functools.partial(stage, parallel)
        return with_gradients(jax.vmap(layer, (0, None), spmd_axis_name=axis))

    wanted = jax.device_get(step(None)(x, params))
    with jax.set_mesh(make_mesh(axis_type, data=2, ep=2, tp=2)):
        sharded = step(PARALLEL, "data" if axis_type == AxisType.Auto else None)
        x = jax.device_put(x, P("data"))
        assert "a vmap runs it in a loop" not in str(te.explain(sharded, x, params))
        assert_close(sharded(x, params), wanted, "float32")
