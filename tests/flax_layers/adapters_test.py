"""LoRA, and Gemma's additions to the layer, in both Flax APIs."""

import dataclasses

import flax.linen as nn
import flax.serialization
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import te_jax as te
from tests.flax_layers.layers import BIASED, X, assert_close, random_params

pytestmark = pytest.mark.usefixtures("on_cpu")

CONFIG = dataclasses.replace(BIASED, separate_gate=True, use_expert_scale=True)
PARAMS = random_params(CONFIG)
NAMES = ["wi_a", "wi_b_gate", "wi_b_up", "wo_a", "wo_b"]
moe = jax.jit(te.moe, static_argnums=2)


def test_nnx_trains_its_lora_alone():
    layer = te.nnx.MoE(CONFIG, params=PARAMS, rngs=nnx.Rngs(0), lora_rank=2, lora_alpha=3)
    only_lora = nnx.DiffState(0, nnx.LoRAParam)
    gradient = nnx.jit(nnx.grad(lambda layer: layer(X)[0].sum(), argnums=only_lora))(layer)
    assert sorted(gradient) == NAMES
    nnx.update(
        layer, jax.tree.map(lambda p, g: p - 0.1 * g, nnx.state(layer, nnx.LoRAParam), gradient)
    )
    assert layer.to_lora().alpha == 3
    assert layer.to_lora().wo_b.any()
    merged = te.merge_lora(layer.to_params(), layer.to_lora())
    assert_close(layer(X, router_input=-X)[0], moe(X, merged, CONFIG, router_input=-X)[0])
    assert te.nnx.MoE(CONFIG, params=PARAMS).to_lora() is None
    with pytest.raises(TypeError, match="needs rngs"):
        te.nnx.MoE(CONFIG, params=PARAMS, lora_rank=2)


def test_linen_keeps_its_lora_in_a_collection():
    module = te.linen.MoE(CONFIG, lora_rank=2, lora_alpha=3)
    new = jax.jit(module.init)(jax.random.key(0), X)
    assert sorted(new["lora"]) == NAMES
    assert (new["params"]["expert_scale"] == 1).all()
    variables = module.variables_from(PARAMS) | {
        "lora": jax.tree.map(lambda p: p + 0.1, new["lora"])
    }
    lora = module.lora_from(variables)
    expected = moe(X, te.merge_lora(PARAMS, lora), CONFIG, router_input=-X)[0]
    assert_close(module.apply(variables, X, router_input=-X)[0], expected)
    stored = flax.serialization.to_bytes((PARAMS, lora))
    restored = flax.serialization.from_bytes(jax.tree.map(np.zeros_like, (PARAMS, lora)), stored)
    jax.tree.map(np.testing.assert_array_equal, restored, (PARAMS, lora))


def test_both_split_their_lora_as_the_experts_are():
    mesh = jax.make_mesh((2, 2), ("ep", "tp"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    options = {"parallel": te.ExpertParallel(tensor_axes=("tp",)), "lora_rank": 2}
    with jax.set_mesh(mesh):
        lora = te.nnx.MoE(CONFIG, rngs=nnx.Rngs(0), **options).to_lora()
        boxes = jax.eval_shape(te.linen.MoE(CONFIG, **options).init, jax.random.key(0), X)["lora"]
    specs = te.param_specs(lora, options["parallel"])
    assert jax.tree.map(lambda leaf: leaf.sharding.spec, lora) == specs
    assert list(nn.get_partition_spec(boxes).values()) == jax.tree.leaves(specs)
