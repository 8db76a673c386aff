"""A layer with 4-bit experts is the layer with the weights that they stand for."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType

import te_jax as te
import te_jax.linen
import te_jax.nnx
from tests.layer.cases import each, loss_of, normal, random_params, separated
from tests.serving.cases import each_format, expanded, is_quantized
from tests.support import assert_close

CONFIG = te.MoEConfig(
    num_experts=4,
    hidden_size=96,
    expert_size=64,
    router=te.RouterConfig(top_k=2),
    use_expert_bias=True,
)
SEPARATE = dataclasses.replace(CONFIG, separate_gate=True)
X = normal(40, 96, dtype="bfloat16") / 4


def plain_params(config):
    params = random_params(dataclasses.replace(config, separate_gate=False))
    if config.separate_gate:  # Halves that differ
        params = dataclasses.replace(params, experts=separated(params.experts))
    return params


@functools.cache
def quantized(config, format):
    return jax.device_get(te.quantize_experts(plain_params(config), config, format=format))


@functools.partial(jax.jit, static_argnums=(2, 3))
def step(x, params, config, parallel=None, lora=None):
    """y, and the gradients of x, the router and any LoRA."""

    def loss(x, router, lora):
        given = dataclasses.replace(params, router=router)
        y, stats = te.moe(x, given, config, parallel=parallel, lora=lora)
        return loss_of(y, stats), y

    return jax.grad(loss, (0, 1, 2), has_aux=True)(x, params.router, lora)


def assert_alike(actual, expected):
    """Each side is rounded, at a few steps."""
    assert_close(actual, expected, tolerance=1e-2)


@each(
    "config, format",
    joined=(CONFIG, "mxfp4"),
    separate=(SEPARATE, "int4"),
    ungated=(dataclasses.replace(CONFIG, activation="gelu", weight_input=True), "int4"),
)
@pytest.mark.parametrize("tokens", [40, pytest.param(500, marks=pytest.mark.gpu)])
@pytest.mark.memcheck
def test_values_and_gradients(config, format, tokens):
    params, x = quantized(config, format), normal(tokens, 96, dtype="bfloat16") / 4
    # On a GPU, the 16-bit kernel rounds once more, before the bias.
    plain = jax.device_put((x, expanded(params, x.dtype)), jax.devices("cpu")[0])
    assert_alike(step(x, params, config), step(*plain, config))


def test_a_shared_expert_in_4_bits():
    config = dataclasses.replace(CONFIG, shared_expert_size=32)
    params = quantized(config, "int4")
    wi, wo = (te.quantize(w, format="mxfp4") for w in (params.shared.wi, params.shared.wo))
    params = dataclasses.replace(params, shared=dataclasses.replace(params.shared, wi=wi, wo=wo))
    assert_alike(step(X, params, config), step(X, expanded(params, X.dtype), config))


@each_format
def test_lora_equals_the_merged_weights(format):
    params = quantized(CONFIG, format)
    lora = te.init_lora(jax.random.key(0), CONFIG, rank=8, alpha=4)
    lora = jax.tree.map(lambda leaf: normal(*leaf.shape) / 4, lora)
    plain = expanded(params, X.dtype)
    assert_alike(step(X, params, CONFIG, lora=lora), step(X, plain, CONFIG, lora=lora))
    merged = te.merge_lora(params, lora)
    assert_close(merged, te.merge_lora(expanded(params, jnp.float32), lora))
    assert_alike(te.moe(X, params, CONFIG, lora=lora)[0], te.moe(X, merged, CONFIG)[0])


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("tokens", [9, 50, 110, 700])  # Each height of tile
@each(
    "config, format, rank, dtype",
    joined=(CONFIG, "mxfp4", 16, "bfloat16"),
    separate=(dataclasses.replace(SEPARATE, weight_input=True), "int4", 3, "bfloat16"),
    ungated=(dataclasses.replace(CONFIG, activation="gelu"), "mxfp4", 40, "float16"),
)
def test_fused_lora_is_that_over_plain_weights(config, format, rank, dtype, tokens):
    config = dataclasses.replace(config, hidden_size=352, expert_size=288)
    params, x = quantized(config, format), normal(tokens, 352, dtype=dtype) / 4
    lora = te.init_lora(jax.random.key(0), config, rank=rank, alpha=rank / 4)
    lora = jax.tree.map(lambda leaf: normal(*leaf.shape) / 4, lora)
    plain = expanded(params, x.dtype)
    assert_alike(step(x, params, config, lora=lora), step(x, plain, config, lora=lora))


@pytest.mark.gpu
@each_format
def test_a_model_sized_lora_step_gives_the_same_bits_on_every_run(format):
    """Only so many stores hold up a warp's loads for long enough that TMA could overtake them."""
    router = te.RouterConfig(top_k=8)
    config = te.MoEConfig(num_experts=32, hidden_size=2048, expert_size=768, router=router)

    @jax.jit
    def operands(key):
        params = te.quantize_experts(te.init_moe(key, config, jnp.bfloat16), config, format=format)
        x = jax.random.normal(key, (16384, 2048), jnp.bfloat16)
        return x, params, te.init_lora(key, config, rank=16)

    x, params, lora = operands(jax.random.key(0))
    lora = jax.tree.map(lambda leaf: normal(*leaf.shape) / 20, lora)
    first = step(x, params, config, lora=lora)
    for _ in range(30):
        again = step(x, params, config, lora=lora)
        assert jax.tree.all(jax.tree.map(jnp.array_equal, again, first))


@each("config, apart", joined=(CONFIG, []), separate=(SEPARATE, ["experts_input_grad"]))
def test_explain_says_which_stages_are_fused(config, apart, cuda_library):
    params, lora = quantized(config, "mxfp4"), te.init_lora(jax.random.key(0), config, rank=3)
    calls = te.explain(lambda x: step(x, params, config, lora=lora), X, platform="cuda").calls
    stages = [call for call in calls if call.step.startswith("experts_")]
    assert [call.step for call in stages if call.kernel != "fused"] == apart
    assert "gather_rows" not in [call.step for call in calls]


def test_stacked_layers_are_quantised_at_once_and_scanned():
    layers = [random_params(CONFIG, seed=seed) for seed in (0, 1)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
    stacked = te.quantize_experts(stacked, CONFIG, format="mxfp4")
    _, ys = jax.lax.scan(lambda _, params: (None, te.moe(X, params, CONFIG)[0]), None, stacked)
    assert_close(ys[0], te.moe(X, quantized(CONFIG, "mxfp4"), CONFIG)[0])


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("ep", "tp"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])


@each(
    "axis_type, parallel",
    tensor=(AxisType.Explicit, te.ExpertParallel(tensor_axes="tp")),
    fsdp=(AxisType.Auto, te.ExpertParallel(data_axes="tp", fsdp_axes="tp", replicated_tokens=True)),
)
def test_on_a_mesh(axis_type, parallel, on_cpu):
    expected = step(X, quantized(SEPARATE, "int4"), SEPARATE)
    with jax.set_mesh(mesh_of(axis_type)):
        params = plain_params(SEPARATE)
        params = jax.device_put(params, te.param_specs(params, parallel))
        if parallel.fsdp_axes:  # 96 / 2 is no whole number of groups.
            params = jax.device_put(params, jax.P())
        params = te.quantize_experts(params, SEPARATE, format="int4")
        params = jax.device_put(params, te.param_specs(params, parallel))
        assert_alike(step(X, params, SEPARATE, parallel), expected)


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_the_flax_layers_hold_them_on_a_mesh(format, on_cpu):
    config = dataclasses.replace(SEPARATE, expert_size=256)
    params, parallel = quantized(config, format), te.ExpertParallel(tensor_axes="tp")
    expected = te.moe(X, params, config)[0]
    logical = {"experts": "exp", "hidden": "embed", "width": "mlp"}
    rules = [("exp", "ep"), ("embed", None), ("mlp", "tp")]
    with jax.set_mesh(mesh := mesh_of(AxisType.Auto)):
        layer = te.nnx.MoE(config, params=params, parallel=parallel, param_dtype=jnp.float32)
        assert_alike(nnx.jit(lambda layer: layer(X)[0])(layer), expected)
        with nn.logical_axis_rules(rules):
            module = te.linen.MoE(config, parallel, logical_axes=logical)
            variables = module.variables_from(params)
            assert_alike(jax.jit(module.apply)(variables, X)[0], expected)
    assert "wo" not in nnx.state(layer, nnx.Param)
    specs = jax.tree.leaves(te.param_specs(params, parallel).experts.wo)
    assert jax.P(*layer.wo.get_metadata("out_sharding")) == specs[0]
    for held in layer.to_params(), module.params_from(variables):
        assert is_quantized(held.experts.wo)
        for leaf, spec in zip(jax.tree.leaves(held.experts.wo), specs, strict=True):
            assert leaf.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 3)


def test_quantize_experts_knows_of_the_gate():
    experts = quantized(CONFIG, "fp8").experts
    assert (experts.wi.gated, experts.wo.gated, experts.wo.format) == (True, False, "fp8")


def test_what_cannot_work_is_refused(on_cpu):
    params, in_fp8 = quantized(CONFIG, "int4"), dataclasses.replace(CONFIG, quantization="fp8")
    mixed = dataclasses.replace(params.experts, wo=quantized(CONFIG, "fp8").experts.wo)
    with pytest.raises(ValueError, match=r"wi is in int4, .* but wo is in FP8"):
        te.moe(X, dataclasses.replace(params, experts=mixed), CONFIG)
    with pytest.raises(ValueError, match=r"config.quantization is 'fp8'"):
        te.quantize_experts(random_params(CONFIG), in_fp8, format="int4")
    with pytest.raises(ValueError, match="wi is in int4 already"):
        te.quantize_experts(params, CONFIG, format="mxfp4")
    with pytest.raises(TypeError, match="QuantizedWeights have no gradient"):
        jax.grad(lambda p: te.moe(X, p, CONFIG)[0].sum(), allow_int=True)(params)
    narrow = dataclasses.replace(SEPARATE, expert_size=32)
    with jax.set_mesh(mesh_of(AxisType.Auto)), pytest.raises(ValueError, match="multiple of 64"):
        te.moe(X, quantized(narrow, "int4"), narrow, parallel=te.ExpertParallel(tensor_axes="tp"))
