"""Parameters are created sharded, with one device's values."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import te_jax as te
import te_jax.linen
import te_jax.nnx
from tests.ep.layers import make_mesh
from tests.meshes.cases import CONFIG, MESHES, either_axis_type

SIZES, PARALLEL = MESHES["sequence"]
LARGE = dataclasses.replace(CONFIG, hidden_size=256, expert_size=256)
SEED = 7


def by_function(parallel):
    return te.init_moe(jax.random.key(SEED), LARGE, parallel=parallel)


def by_nnx(parallel):
    return te.nnx.MoE(LARGE, rngs=nnx.Rngs(SEED), parallel=parallel).to_params()


def by_linen(parallel):
    layer = te.linen.MoE(LARGE, parallel=parallel, kernel_init=linen.initializers.normal(0.1))
    return te.linen.MoE.params_from(layer.init(jax.random.key(SEED), np.ones((8, 256), np.float32)))


@either_axis_type
@pytest.mark.parametrize("create", [by_function, by_nnx, by_linen])
def test_new_parameters_are_sharded_and_never_whole(create, axis_type):
    expected = jax.device_get(create(None))
    mesh = make_mesh(axis_type, **SIZES)
    with jax.set_mesh(mesh):
        params = create(PARALLEL)
        memory = jax.jit(create, static_argnums=0).lower(PARALLEL).compile().memory_analysis()
    jax.tree.map(np.testing.assert_array_equal, params, expected)
    specs = te.param_specs(params, PARALLEL)
    for array, spec in zip(jax.tree.leaves(params), jax.tree.leaves(specs), strict=True):
        assert array.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), array.ndim)
    whole = sum(array.nbytes for array in jax.tree.leaves(expected.experts.wi))
    assert memory.temp_size_in_bytes < whole


def test_fsdp_leaves_the_shared_experts_place_in_linens_stored_tree():
    layer = te.linen.MoE(CONFIG, parallel=te.ExpertParallel(fsdp_axes="data"))
    with jax.set_mesh(make_mesh(**SIZES)):
        variables = jax.eval_shape(layer.init, jax.random.key(0), np.ones((8, 32), np.float32))
    boxed = {name for name, v in variables["params"].items() if isinstance(v, linen.Partitioned)}
    assert boxed == {"wi_gate", "wi_up", "wo", "bi_gate", "bi_up", "bo"}


def test_specs_cover_stacked_abstract_parameters_wherever_they_are():
    keys = jax.random.split(jax.random.key(0), 3)
    stacked = jax.eval_shape(jax.vmap(lambda key: te.init_moe(key, CONFIG)), keys)
    specs = te.param_specs({"step": 0, "moments": [stacked]}, PARALLEL)
    (layers,) = specs["moments"]
    assert specs["step"] == layers.router == layers.shared_gate == P()
    assert layers.experts == te.ExpertParams(
        wi=(P(None, "ep", "data", "tp"),) * 2,
        wo=P(None, "ep", "tp", "data"),
        bi=(P(None, "ep", "tp"),) * 2,
        bo=P(None, "ep", "data"),
    )
    assert layers.shared.wo == P(None, "tp", "data")
