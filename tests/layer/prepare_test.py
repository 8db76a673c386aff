"""`prepare`, and the calls that take its weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import te_jax as te
from tests.ep.layers import make_mesh
from tests.layer.cases import PLAIN, backend_fixture, each, loss_of, normal, random_params

backend = backend_fixture("cpu", "v2")

CAST = dataclasses.replace(PLAIN, hidden_size=200, expert_size=144, use_expert_bias=True)
FP8 = dataclasses.replace(CAST, quantization="fp8")


def step(x, params, prepared, config, parallel=None):
    def loss(x, params):
        y, stats = te.moe(x, params, config, prepared=prepared, parallel=parallel)
        return loss_of(y, stats), y

    return jax.grad(loss, (0, 1), has_aux=True)(x, params)


def operands(config):
    return normal(48, config.hidden_size, dtype="bfloat16"), random_params(config)


def assert_same_bits(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def steps_of(function, *args):
    return [call.step for call in te.explain(function, *args, platform="cuda").calls]


@pytest.mark.memcheck
@each(
    "config",
    cast=CAST,
    fp8=FP8,
    separate_gate=dataclasses.replace(FP8, separate_gate=True),
    odd_and_ungated=dataclasses.replace(FP8, hidden_size=43, expert_size=13, activation="gelu"),
)
def test_results_and_gradients_have_the_unprepared_bits(config, backend):
    x, params = operands(config)
    ready = jax.jit(te.prepare, static_argnums=(1, 2))(params, config, jnp.bfloat16)
    run = jax.jit(step, static_argnums=3)
    assert_same_bits(run(x, params, ready, config), run(x, params, None, config))


def test_frozen_weights_are_only_transposed(on_cpu):
    x, params = operands(FP8)
    wi, wo = te.quantize(params.experts.wi, gated=True), te.quantize(params.experts.wo)
    params = dataclasses.replace(params, experts=dataclasses.replace(params.experts, wi=wi, wo=wo))

    @jax.jit
    @jax.grad
    def input_grad(x, ready):
        return loss_of(*te.moe(x, params, FP8, prepared=ready))

    assert_same_bits(input_grad(x, te.prepare(params, FP8, x.dtype)), input_grad(x, None))


@each(
    "axis_type, parallel",
    fsdp=(AxisType.Explicit, te.ExpertParallel(fsdp_axes="other", capacity_factor=0.5)),
    tensor=(AxisType.Auto, te.ExpertParallel(tensor_axes="other")),
)
def test_on_a_mesh(axis_type, parallel):
    config = dataclasses.replace(FP8, hidden_size=256, expert_size=256, separate_gate=True)
    x, params = operands(config)
    with jax.set_mesh(make_mesh(axis_type, ep=2, other=2)):
        params = jax.device_put(params, te.param_specs(params, parallel))
        ready = te.prepare(params, config, x.dtype)
        ready = jax.device_put(ready, te.param_specs(ready, parallel))
        run = jax.jit(step, static_argnums=(3, 4))
        assert_same_bits(*(run(x, params, r, config, parallel) for r in (ready, None)))


@pytest.mark.usefixtures("cuda_library")
def test_one_pass_serves_stacked_layers_and_their_recomputation():
    x, params = operands(FP8)
    stacked = jax.tree.map(lambda leaf: np.stack([leaf] * 3), params)

    def loss(stacked, prepares):
        @jax.checkpoint
        def layer(x, weights):
            return te.moe(x, weights[0], FP8, prepared=weights[1])[0], None

        ready = te.prepare(stacked, FP8, x.dtype) if prepares else None
        return jax.lax.scan(layer, x, (stacked, ready))[0].astype(jnp.float32).sum()

    for prepares, launches in (True, 2), (False, 4):
        steps = steps_of(jax.grad(functools.partial(loss, prepares=prepares)), stacked)
        assert steps.count("quantize_weights") == launches


@pytest.mark.usefixtures("cuda_library")
def test_fp8s_backward_pass_moves_no_rows_or_weights_in_xla():
    x, params = operands(dataclasses.replace(FP8, use_expert_bias=False))
    config = dataclasses.replace(FP8, use_expert_bias=False)
    lowered = jax.jit(step, static_argnums=3).trace(x, params, None, config)
    text = lowered.lower(lowering_platforms=("cuda",)).as_text()
    rows = len(x) * config.router.top_k
    large = "f8E4M3", f"<{rows}x{config.expert_size}x", f"<{rows}x{2 * config.expert_size}x"
    lines = [line for line in text.splitlines() if any(part in line for part in large)]
    lines = [line for line in lines if "-> tensor<0x" not in line and ": tensor<f8" not in line]
    operations = {word for line in lines for word in line.split() if word.startswith("stablehlo.")}
    assert operations == {"stablehlo.custom_call", "stablehlo.reshape", "stablehlo.bitcast_convert"}


@pytest.mark.parametrize("config", [CAST, FP8], ids=["cast", "fp8"])
def test_check_values_catches_stale_weights(config, on_cpu):
    x, params = operands(config)
    ready = te.prepare(params, config, x.dtype)
    with te.config.check_values(True):
        run = jax.jit(lambda params: te.moe(x, params, config, prepared=ready)[0])
        assert np.isfinite(np.float32(run(params))).all()
        params.experts.wo[3, 100, 7] += 0.25
        with pytest.raises(Exception, match="prepared is stale"):
            run(params).block_until_ready()


def test_what_was_prepared_for_another_call_is_refused():
    x, params = operands(CAST)

    def call(ready, config=CAST):
        jax.eval_shape(lambda ready: te.moe(x, params, config, prepared=ready), ready)

    def prepared(params=params, dtype=jnp.bfloat16):
        return jax.eval_shape(lambda params: te.prepare(params, CAST, dtype), params)

    with pytest.raises(TypeError, match="for x of float16, but x is bfloat16"):
        call(prepared(dtype=jnp.float16))
    with pytest.raises(ValueError, match="its quantization is None, not 'fp8'"):
        call(prepared(), FP8)
    with pytest.raises(ValueError, match=r"not of these experts: it holds bfloat16\[2, 4, 200"):
        call(prepared(jax.tree.map(lambda leaf: np.stack([leaf] * 2), params)))
    with pytest.raises(TypeError, match=r"what te_jax\.prepare returns; got MoEParams"):
        call(params)


@pytest.mark.usefixtures("cuda_library")
@each(
    "config, tokens, words",
    cast=(CAST, 48, "casts the float32 weights to bfloat16 in every call: te_jax.prepare"),
    few_rows=(FP8, 48, "slower than 16 bits with 24 rows per expert"),
    narrow=(FP8, 48_000, "slower than 16 bits with experts of width 144"),
)
def test_explain_says_what_slows_a_call_until_it_is_prepared(config, tokens, words):
    x, params = jax.ShapeDtypeStruct((tokens, 200), jnp.bfloat16), random_params(config)

    def report(prepares):
        def layer(x, params):
            ready = te.prepare(params, config, x.dtype) if prepares else None
            return te.moe(x, params, config, prepared=ready)

        return str(te.explain(layer, x, params, platform="cuda"))

    assert words in report(prepares=False)
    assert words not in report(prepares=True)
