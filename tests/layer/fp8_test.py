"""`experts` and `moe` in FP8."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from te_jax._src.core.call import Call
from te_jax._src.experts.activations import BUILT_IN, activate
from te_jax._src.experts.passes import Batch
from te_jax._src.experts.prepared import prepare
from te_jax._src.experts.prepared import rounded as with_rounded_weights
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.fp8 import quantize_rows
from te_jax._src.formats.recipes import RECIPES
from tests.layer import oracle
from tests.layer.cases import EVERY_OPTION, Case, backend_fixture, each, normal, random_params, step
from tests.support import assert_close, relative_error

backend = backend_fixture("cpu", "v2", "v2_portable")
fused_backend = backend_fixture("v2")

Fp8 = functools.partial(Case, quantization="fp8", hidden_size=200, expert_size=144)
# Each e4m3 operand is off by about 2.6%, and a gradient passes through up to seven of them.
TOLERANCE = 0.08
CONFIG = dataclasses.replace(EVERY_OPTION, hidden_size=32, expert_size=16, quantization="fp8")


def quantized(params, gated=True):
    return dataclasses.replace(
        params, wi=te.quantize(params.wi, gated=gated), wo=te.quantize(params.wo)
    )


def check(case, backend):
    operands = x, ids, weights, params, _ = case.operands()
    actual = case.run(*operands)
    options = case.options
    assert_close(actual, oracle.experts(*operands, **options), tolerance=TOLERANCE)
    assert not actual["y"][2].any() and not actual["dx"][2].any()
    assert not any(grad[1].any() for grad in jax.tree.leaves(actual["dparams"]))

    def operand(dequantized):
        """For a bfloat16 result, the emulation on a GPU multiplies in bfloat16."""
        is_rounded = backend == "v2_portable" and case.dtype == "bfloat16"
        return dequantized.astype(jnp.bfloat16) if is_rounded else dequantized

    # Against the same roundings, what is left is those that 16-bit noise tips the other way.
    rounded = dataclasses.replace(
        params,
        wi=operand(oracle.round_weights(params.wi, gated=oracle.is_gated(case.activation))),
        wo=operand(oracle.round_weights(params.wo)),
    )
    options["round_rows"] = lambda rows: oracle.wide(operand(oracle.round_rows(rows)))
    exact = oracle.experts(x, ids, weights, rounded, x, **options)
    assert relative_error(actual["y"], exact["y"]) < 0.015


@pytest.mark.memcheck
@each(
    swiglu=Fp8(),
    weighted_input_and_bias=Fp8(weight_input=True, bias=True, dtype="float16"),
    ungated=Fp8(activation="gelu", bias=True),
    separate_gate=Fp8(separate_gate=True, bias=True),
    separate_odd_sizes=Fp8(separate_gate=True, hidden_size=43, expert_size=13),
    swiglu_with_parameters=Fp8(activation=te.SwiGLU(alpha=1.3, up_bias=0.5)),
    odd_sizes=Fp8(hidden_size=43, expert_size=13, dtype="float32"),
)
def test_matches_float64(case, backend):
    check(case, backend)


@each(
    long_reduction=Fp8(tokens=3001, num_experts=12, hidden_size=1096, expert_size=256),
    wide_experts=Fp8(tokens=3001, num_experts=12, expert_size=656, activation="geglu", bias=True),
    wide_ungated=Fp8(tokens=3001, expert_size=400, activation="squared_relu", weight_input=True),
    ungated_with_bias=Fp8(tokens=700, expert_size=272, activation="gelu", bias=True),
    separate_gate=Fp8(tokens=3001, num_experts=12, expert_size=656, separate_gate=True, bias=True),
    decode=Fp8(tokens=16, top_k=8, num_experts=64, hidden_size=1024, expert_size=256),
)
def test_many_tiles(case, fused_backend):
    check(case, fused_backend)


@pytest.mark.memcheck
@pytest.mark.parametrize("activation", BUILT_IN)
def test_the_fused_stage_agrees_with_separate_steps(activation, fused_backend):
    case = Fp8(tokens=700, expert_size=272, activation=activation)
    x, ids, weights, params, dy = case.operands()

    def serve(activation):
        stored = jax.jit(quantized, static_argnums=1)(params, case.activation in oracle.GATED)
        return jax.jit(functools.partial(te.experts, activation=activation))(
            x, ids, weights, stored
        )

    fused = serve(activation)
    # Training also stores the pre-activations.
    np.testing.assert_array_equal(fused, case.run(x, ids, weights, params, dy)["y"])
    assert relative_error(fused, serve(functools.partial(activate, BUILT_IN[activation]))) < 0.005


def test_weights_quantised_beforehand_give_the_same_bits(backend):
    case = Fp8()
    x, ids, weights, params, dy = case.operands()
    expected = case.run(x, ids, weights, params, dy)

    @jax.jit
    def run(x, weights, params):
        y, pull_back = jax.vjp(lambda x, w: te.experts(x, jnp.asarray(ids), w, params), x, weights)
        return y, *pull_back(dy)

    actual = run(x, weights, jax.jit(quantized)(params))
    for name, array in zip(("y", "dx", "dweights"), actual, strict=True):
        np.testing.assert_array_equal(array, expected[name], name)


def test_a_quantised_pair_gives_the_joined_layouts_results(backend):
    x, ids, weights, params, dy = Fp8().operands()

    @jax.jit
    def run(x, ids, params):
        y, pull_back = jax.vjp(lambda x: te.experts(x, ids, weights, params), x)
        return y, *pull_back(dy)

    pair = te.ExpertParams(
        tuple(map(te.quantize, np.split(params.wi, 2, -1))), te.quantize(params.wo)
    )
    jax.tree.map(np.testing.assert_array_equal, run(x, ids, pair), run(x, ids, quantized(params)))


def test_nan_stays_with_its_token_and_zeros_stay_zeros(backend):
    case = Fp8()
    x, *rest = case.operands()
    clean = case.run(x, *rest)
    x[7, 130], x[8] = np.nan, 0
    spoiled = case.run(x, *rest)
    assert np.isnan(spoiled["y"][7]).all() and not spoiled["y"][8].any()
    for name in "y", "dx", "dweights":
        np.testing.assert_array_equal(*(np.delete(r[name], [7, 8], 0) for r in (spoiled, clean)))


def test_tokens_may_come_quantised(backend):
    x, ids, weights, params, _ = Fp8().operands()

    @jax.jit
    def both_ways(x, params):
        call = Call.here("test")
        spec = ExpertsSpec(activation=te.SwiGLU(), call=call, recipe=RECIPES["fp8"])
        params = with_rounded_weights(prepare(params, x.dtype, spec), spec, for_backward=False)
        plan = te.permute(x, jnp.asarray(ids), 5)[2]
        batches = (
            Batch(0 * x, weights, plan, quantize_rows(x, call=call)),
            Batch(x, weights, plan, None),
        )
        return [batch.forward(spec, params, None, keep=True)[0] for batch in batches]

    np.testing.assert_array_equal(*both_ways(x, params))


def swiglu(pre):
    gate, up = jnp.split(pre, 2, axis=-1)
    return jax.nn.silu(gate) * up


@each("activation", built_in="swiglu", callers=swiglu)
def test_a_layer_with_a_quantised_shared_expert_is_near_the_exact_one(activation, on_cpu):
    x, params = normal(40, 32), random_params(CONFIG)
    run = jax.jit(step, static_argnums=2)
    expected = run(x, params, dataclasses.replace(CONFIG, quantization=None))
    params = dataclasses.replace(params, shared=quantized(params.shared))
    actual = run(x, params, dataclasses.replace(CONFIG, activation=activation))
    assert relative_error(actual["y"], expected["y"]) > 0.01, "nothing was rounded"
    np.testing.assert_array_equal(actual["stats"].counts, expected["stats"].counts)
    for results in actual, expected:
        results["dparams"] = results["dparams"].experts
    assert_close(actual, expected, tolerance=TOLERANCE)


@pytest.mark.usefixtures("cuda_library")
@each(
    "expert_size, dtype, gated, capability, reason",
    fused=(16, "bfloat16", True, "9.0", "fused wgmma FP8"),
    whole_blocks=(128, "bfloat16", False, "9.0", "fused wgmma FP8"),
    shared_scales=(16, "bfloat16", False, "9.0", "not fused, as wi was quantised with gated=False"),
    odd_width=(24, "bfloat16", True, "9.0", "not fused, as F is 24"),
    float32=(16, "float32", True, "9.0", "not fused, as x is float32"),
    ampere=(16, "bfloat16", True, "8.0", "not fused; FP8 is emulated"),
)
def test_explain(expert_size, dtype, gated, capability, reason):
    config = dataclasses.replace(CONFIG, expert_size=expert_size)
    params = random_params(config, dtype)
    experts = jax.eval_shape(functools.partial(quantized, gated=gated), params.experts)
    inputs = normal(6, 32, dtype=dtype), dataclasses.replace(params, experts=experts)
    with te.config.compute_capability(capability), te.config.enforce_v2_grouped_gemm(True):
        calls = te.explain(functools.partial(step, config=config), *inputs, platform="cuda").calls
    (up,) = (call for call in calls if call.step == "experts_up_fp8")
    assert up.reason.startswith(reason)
    assert all(call.graph_safe and not call.refused for call in calls)
    assert sum(call.step == "grouped_gemm_fp8" for call in calls) == 2
    assert sum(call.step == "experts_down_grad_fp8" for call in calls) == 1


def test_bad_arguments():
    x, ids, weights, params, _ = Fp8().operands()
    ids = jnp.asarray(ids)
    with pytest.raises(ValueError, match=r"experts\.wo has no gate"):
        jax.eval_shape(
            lambda: te.experts(
                x, ids, weights, dataclasses.replace(params, wo=te.quantize(params.wo, gated=True))
            )
        )
    with jax.enable_x64(True), pytest.raises(TypeError, match=r"With FP8, x must be .*got float64"):
        te.experts(np.float64(x), ids, weights, params, quantization="fp8")
