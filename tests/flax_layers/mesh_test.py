"""The layers' variables on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType

import te_jax as te
from tests.flax_layers.layers import APIS, BIASED, FULL, X, assert_close, by_name, random_params

PARALLEL = te.ExpertParallel(data_axes=("fsdp",), fsdp_axes=("fsdp",))
AXIS_TYPES = {
    "explicit": (AxisType.Explicit,) * 2,
    "auto": (AxisType.Auto,) * 2,
    "mixed": (AxisType.Auto, AxisType.Explicit),
}
WI_SHARD = (2, 4, 8)


def set_mesh(kind):
    cpus = jax.devices("cpu")[:4]
    return jax.set_mesh(jax.make_mesh((2, 2), ("fsdp", "ep"), AXIS_TYPES[kind], devices=cpus))


def shard_shape(array):
    return array.sharding.shard_shape(array.shape)


def assert_on_mesh(tree):
    assert {len(leaf.sharding.device_set) for leaf in jax.tree.leaves(tree)} == {4}


@pytest.fixture(scope="module")
def on_one_device():
    """Linen's initial variables, and what they give."""
    with jax.default_device(jax.devices("cpu")[0]):
        result, variables = jax.jit(te.linen.MoE(BIASED).init_with_output)(jax.random.key(0), X)
    return variables, result


@pytest.mark.parametrize(
    ("kind", "jitted"), [("explicit", False), *((kind, True) for kind in AXIS_TYPES)]
)
def test_linen_init_splits_the_experts(kind, jitted, on_one_device):
    module = te.linen.MoE(BIASED, parallel=PARALLEL)
    with set_mesh(kind):
        variables = (jax.jit(module.init) if jitted else module.init)(jax.random.key(0), X)
        assert_on_mesh(variables)
        assert shard_shape(variables["params"]["wi"].value) == WI_SHARD
        assert nn.get_partition_spec(variables)["params"]["wi"] == jax.P("ep", "fsdp", None)
        # Flax's bytes and pickles come back like this: in their boxes, but on the host.
        on_host = jax.device_get(variables)
        result = jax.device_get(jax.jit(module.apply)(on_host, X))
    assert_close((nn.unbox(on_host), result), on_one_device)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.parametrize("parallel", [PARALLEL, None], ids=["parallel", "replicated"])
def test_resumes_from_params_that_were_loaded_outside_the_mesh(api, kind, parallel, tmp_path):
    params = jax.device_put(random_params(FULL), jax.devices("cpu")[0])
    zeros = jax.tree.map(jnp.zeros_like, params)
    with set_mesh(kind), ocp.StandardCheckpointer() as checkpointer:
        variables, step = api(FULL, params, parallel=parallel)
        step = jax.jit(step)
        _, variables = step(variables, X)
        checkpointer.save(tmp_path / "step", variables)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", api(FULL, zeros, parallel=parallel)[0])
        assert_on_mesh(restored)
        assert shard_shape(by_name(restored)["wi"]) == (WI_SHARD if parallel else (4, 8, 8))
        jax.tree.map(np.testing.assert_array_equal, step(restored, X), step(variables, X))


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_stacked_layers_are_split_by_expert(kind):
    with jax.default_device(jax.devices("cpu")[0]):
        params = jax.tree.map(jnp.asarray, random_params(BIASED, 3))
    with set_mesh(kind):
        layers = nnx.vmap(lambda p: te.nnx.MoE(BIASED, params=p, parallel=PARALLEL))(params)
        linen = te.linen.MoE(BIASED, parallel=PARALLEL).variables_from(params)
    for variables in nnx.state(layers), linen:
        assert_on_mesh(variables)
        assert shard_shape(by_name(variables)["wi"]) == (3, *WI_SHARD)


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_nnx_layers_can_be_made_under_jit(kind):
    params = random_params(BIASED)

    def make():
        return [
            te.nnx.MoE(BIASED, params=params, parallel=PARALLEL),
            te.nnx.MoE(BIASED, rngs=nnx.Rngs(0), parallel=PARALLEL),
        ]

    with set_mesh(kind):
        for layer in *nnx.jit(make)(), *make():
            assert_on_mesh(nnx.state(layer))
            assert shard_shape(layer.wi[...]) == WI_SHARD
        without_devices = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(without_devices):
        assert nnx.eval_shape(make)[0].wi.shape == (4, 8, 8)
