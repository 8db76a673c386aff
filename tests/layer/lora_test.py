"""LoRA on the experts. tests/properties holds its values and gradients to the merged weights'."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import te_jax as te
from tests.layer.cases import backend_fixture, each, normal, random_params
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("on_cpu")

backend = backend_fixture("cpu", "v2")
KEY = jax.random.key(0)
CONFIG = te.MoEConfig(
    num_experts=4, hidden_size=32, expert_size=16, router=te.RouterConfig(top_k=2)
)
SEPARATE = dataclasses.replace(CONFIG, separate_gate=True)
X = np.random.default_rng(0).standard_normal((16, 32), np.float32)
moe = jax.jit(te.moe, static_argnames=("config", "parallel"))


def trained(config, rank=4):
    rng = np.random.default_rng(1)
    lora = te.init_lora(KEY, config, rank=rank, alpha=6)
    return jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32) / 5, lora)


def in_fp8(params):
    wi, wo = te.quantize(params.experts.wi, gated=True), te.quantize(params.experts.wo)
    return dataclasses.replace(params, experts=te.ExpertParams(wi, wo))


def test_a_new_lora_changes_nothing_and_can_learn():
    params, lora = te.init_moe(KEY, CONFIG), te.init_lora(KEY, CONFIG, rank=4, alpha=8)
    shapes = [leaf.shape for leaf in jax.tree.leaves(lora)]
    assert shapes == [(4, 32, 4), (4, 4, 32), (4, 16, 4), (4, 4, 32)]
    assert_close(moe(X, params, CONFIG, lora=lora)[0], moe(X, params, CONFIG)[0])
    gradient = jax.grad(lambda lora: moe(X, params, CONFIG, lora=lora)[0].sum())(lora)
    assert [bool(leaf.any()) for leaf in jax.tree.leaves(gradient)] == [False, True, False, True]


@pytest.mark.parametrize("config", [CONFIG, SEPARATE], ids=["joined", "separate"])
def test_merging_gives_the_same_layer(config):
    params, lora = te.init_moe(KEY, config), trained(config)
    merged = te.merge_lora(params, lora)
    assert_close(moe(X, merged, config)[0], moe(X, params, config, lora=lora)[0])
    stack = functools.partial(jax.tree.map, lambda leaf: np.stack([leaf, leaf]))
    assert_close(te.merge_lora(stack(params.experts), stack(lora)), stack(merged.experts))


def test_over_quantised_weights():
    params, lora = in_fp8(te.init_moe(KEY, CONFIG)), trained(CONFIG)
    merged = te.merge_lora(params, lora)
    assert merged.experts.wi.dtype == jnp.float32
    assert_close(merged.experts.wo, params.experts.wo.dequantize() + 1.5 * lora.wo_a @ lora.wo_b)
    assert te.merge_lora(params, lora, dtype=jnp.bfloat16).experts.wo.dtype == jnp.bfloat16

    def gradients(layer):
        return jax.jit(jax.value_and_grad(lambda x, lora: (layer(x, lora) ** 2).sum(), (0, 1)))(
            X, lora
        )

    actual = gradients(lambda x, lora: moe(x, params, CONFIG, lora=lora)[0])
    expected = gradients(lambda x, lora: moe(x, te.merge_lora(params, lora), CONFIG)[0])
    assert_close(actual, expected, tolerance=0.12)  # The rows are rounded to FP8.


def test_float32_factors_get_float32_gradients_from_16_bit_tokens():
    params, x = te.init_moe(KEY, CONFIG), X.astype(jnp.bfloat16)
    loss = lambda lora: moe(x, params, CONFIG, lora=lora)[0].astype(jnp.float32).sum()  # noqa: E731
    for leaf in jax.tree.leaves(jax.device_get(jax.grad(loss)(trained(CONFIG)))):
        assert np.mean(leaf != leaf.astype(jnp.bfloat16).astype(np.float32)) > 0.5


@pytest.mark.parametrize(
    "parallel", [None, te.ExpertParallel(capacity_factor=0.5)], ids=["local", "rounds"]
)
def test_frozen_weights_are_neither_copied_nor_differentiated(parallel):
    config = dataclasses.replace(CONFIG, hidden_size=1024, expert_size=1024)
    mesh = jax.make_mesh((2,), ("ep",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh if parallel else None):
        params = jax.eval_shape(lambda: te.init_moe(KEY, config, jnp.bfloat16, parallel=parallel))
        lora = jax.eval_shape(lambda: te.init_lora(KEY, config, rank=8, parallel=parallel))

        def loss(x, lora, params):
            return te.moe(x, params, config, lora=lora, parallel=parallel)[0].sum()

        x = jax.ShapeDtypeStruct((8, 1024), jnp.bfloat16)
        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(x, lora, params)
    made = [
        line.rpartition("->")[2] for line in lowered.as_text().splitlines() if "custom_call" in line
    ]
    assert made
    assert not [types for types in made if "x1024x1024x" in types or "x1024x2048x" in types]
    if parallel is None:  # XLA's CPU compiler widens whatever 16-bit array enters a loop.
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 2 * 1024 * 1024


def test_explain_says_that_it_is_fused_but_slower_than_merged(cuda_library):
    params, lora = te.init_moe(KEY, CONFIG), te.init_lora(KEY, CONFIG, rank=3)
    step = jax.grad(lambda lora, x: te.moe(x, params, CONFIG, lora=lora)[0].astype(float).sum())
    calls = te.explain(step, lora, X.astype(jnp.bfloat16), platform="cuda").calls
    assert {call.kernel for call in calls if call.step.startswith("experts_")} == {"fused"}
    assert "gather_rows" not in [call.step for call in calls]
    assert any("call merge_lora" in call.reason for call in calls)


@pytest.mark.memcheck
@each(
    "rank, options",
    joined=(16, {"use_expert_bias": True}),
    separate_gate=(3, {"separate_gate": True, "weight_input": True}),
    two_steps=(72, {"activation": "gelu"}),
)
def test_values_and_gradients_are_those_of_the_merged_weights(rank, options, backend):
    config = dataclasses.replace(CONFIG, hidden_size=264, expert_size=136, **options)
    x, dy = normal(2, 330, 264, dtype="bfloat16")
    params, lora = random_params(config), trained(config, rank)

    @functools.partial(jax.jit, static_argnums=0)
    def results(merges, x, params, lora):
        def layer(x, lora):
            if merges:
                return te.moe(x, te.merge_lora(params, lora), config)[0]
            return te.moe(x, params, config, lora=lora)[0]

        y, pull_back = jax.vjp(layer, x, lora)
        return y, pull_back(dy)

    assert_close(results(False, x, params, lora), results(True, x, params, lora), tolerance=0.02)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_every_kind_of_axis(kind):
    mesh = jax.make_mesh((2, 2, 2), ("ep", "dp", "tp"), (kind,) * 3, devices=jax.devices("cpu"))
    parallel = te.ExpertParallel(data_axes=("dp",), fsdp_axes=("dp",), tensor_axes=("tp",))

    def run(parallel):
        params = te.init_moe(KEY, SEPARATE, parallel=parallel)
        new = te.init_lora(KEY, SEPARATE, rank=4, parallel=parallel)
        lora = jax.device_put(
            trained(SEPARATE), parallel and te.param_specs(trained(SEPARATE), parallel)
        )

        def loss(lora, params):
            return (te.moe(X, params, SEPARATE, lora=lora, parallel=parallel)[0] ** 2).sum()

        return new, jax.jit(jax.grad(loss))(lora, params), te.merge_lora(params, lora)

    with jax.set_mesh(mesh):
        actual = run(parallel)
    assert actual[0].wi_a.sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P("ep", "dp")), 3)
    assert actual[0].wi_b[1].sharding.spec == jax.P("ep", None, "tp")
    assert_close(actual, run(None))


def test_what_does_not_fit_is_named():
    params, lora = te.init_moe(KEY, CONFIG), trained(CONFIG)
    for call, kind, message in [
        (lambda: te.moe(X, params, CONFIG, lora=params), TypeError, "must be a LoRA"),
        (
            lambda: te.moe(X, params, CONFIG, lora=trained(SEPARATE)),
            ValueError,
            "pairs, or neither",
        ),
        (
            lambda: te.merge_lora(params, dataclasses.replace(lora, wo_a=lora.wi_a)),
            ValueError,
            r"wo_a must have shape \[4, 16, 4\]",
        ),
        (lambda: te.merge_lora(lora, lora), TypeError, "params must be"),
        (lambda: te.init_lora(KEY, CONFIG, rank=0), ValueError, "rank"),
        (lambda: te.init_lora(KEY, CONFIG, alpha=np.nan), ValueError, "alpha"),
    ]:
        with pytest.raises(kind, match=message):
            call()
