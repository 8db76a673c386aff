"""The contract of `experts` on every backend, forward and backward, against float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from te_jax._src.core.call import Call
from te_jax._src.experts.passes import Batch, Gradients
from te_jax._src.experts.prepared import prepare
from te_jax._src.experts.spec import ExpertsSpec
from tests.layer import oracle
from tests.layer.cases import Case, backend_fixture, each, value_and_grads
from tests.support import assert_close

backend = backend_fixture("cpu", "reference", "v2", "v2_portable")
native_backend = backend_fixture("cpu", "v2")
fused_backend = backend_fixture("v2")


@pytest.mark.memcheck
@each(
    swiglu=Case(),
    gpt_oss=Case(activation="clamped_swiglu", bias=True),
    llama4=Case(top_k=1, weight_input=True),
    weighted_input_and_bias=Case(weight_input=True, bias=True, dtype="float16"),
    ungated=Case(activation="gelu", bias=True, expert_size=264),
    separate_gate=Case(separate_gate=True, bias=True),
    separate_gate_and_weighted_input=Case(separate_gate=True, weight_input=True, dtype="float16"),
    separate_odd_sizes=Case(separate_gate=True, hidden_size=43, expert_size=13, bias=True),
    swiglu_with_parameters=Case(activation=te.SwiGLU(alpha=0.8, limit=5, up_bias=-0.5)),
    odd_sizes=Case(hidden_size=43, expert_size=13, bias=True),
)
def test_matches_float64(case, backend):
    case.check(backend)


@each(
    geglu=Case(activation="geglu", dtype="float16"),
    relu=Case(activation="relu"),
    squared_relu=Case(activation="squared_relu"),
    float32=Case(dtype="float32", bias=True),
    one_token=Case(tokens=1, top_k=8, num_experts=40),
    more_experts_than_slots=Case(tokens=20, num_experts=700, hidden_size=32, expert_size=16),
    most_slots=Case(tokens=9, top_k=64),
    no_tokens=Case(tokens=0, bias=True),
    no_hidden_size=Case(hidden_size=0, bias=True),
    no_expert_size=Case(expert_size=0, bias=True),
)
def test_other_activations_dtypes_and_shapes(case, native_backend):
    case.check(native_backend)


def test_float64(on_cpu):
    with jax.enable_x64(True):
        Case(dtype="float64", bias=True).check("cpu")


MANY_TILES = functools.partial(Case, tokens=3001, top_k=4, num_experts=12)


@each(
    long_reduction=MANY_TILES(hidden_size=1096, expert_size=200),
    wide_experts=MANY_TILES(hidden_size=200, expert_size=648, dtype="float16"),
    gpt_oss=MANY_TILES(hidden_size=328, expert_size=328, activation="clamped_swiglu", bias=True),
    ungated=MANY_TILES(hidden_size=512, expert_size=512, activation="squared_relu"),
    llama4=MANY_TILES(hidden_size=256, expert_size=256, weight_input=True),
    separate_gate=MANY_TILES(hidden_size=328, expert_size=648, separate_gate=True, bias=True),
    separate_whole_tiles=MANY_TILES(hidden_size=512, expert_size=256, separate_gate=True),
    separate_long_groups=MANY_TILES(tokens=9000, num_experts=3, separate_gate=True),
    decode=Case(tokens=64, top_k=8, num_experts=64, hidden_size=1024, expert_size=256),
)
def test_many_tiles(case, fused_backend):
    case.check(fused_backend)


@pytest.mark.memcheck
@each("expert", none_used=-1, all_to_the_last=4, all_past_the_last=5)
def test_every_slot_has_the_same_id(expert, backend):
    Case().check(backend, np.full((150, 3), expert, np.int32))


def test_nan_stays_with_its_token_and_its_expert(backend):
    case = Case(activation="clamped_swiglu", bias=True)
    x, ids, weights, params, dy = case.operands()
    clean = case.run(x, ids, weights, params, dy)
    x[7], dy[11], params.wi[3, 0, 0], params.wo[3, 0, 0] = np.nan, np.inf, np.nan, np.inf
    spoiled = case.run(x, ids, weights, params, dy)
    touched = (ids == 3).any(1) | np.isin(np.arange(case.tokens), [7, 11])
    assert np.isnan(spoiled["y"][7]).all() and touched.mean() < 0.5
    for name in "y", "dx", "dweights":
        np.testing.assert_array_equal(spoiled[name][~touched], clean[name][~touched], name)


def test_the_same_bits_on_every_run_with_and_without_a_gradient(backend):
    case = Case()
    operands = case.operands()
    first, second = case.run(*operands), case.run(*operands)
    jax.tree.map(np.testing.assert_array_equal, first, second)
    np.testing.assert_array_equal(jax.jit(te.experts)(*operands[:-1]), first["y"])


def test_a_callers_activation_may_have_parameters_of_its_own(native_backend):
    x, ids, weights, params, dy = Case(bias=True).operands()

    @jax.jit
    def run(x, weights, params, gain):
        def layer(x, weights, params, gain):
            def activation(pre):
                gate, up = jnp.split(pre, 2, axis=-1)
                return gain * jax.nn.silu(gate) * up

            return te.experts(x, jnp.asarray(ids), weights, params, activation=activation)

        y, pull_back = jax.vjp(layer, x, weights, params, gain)
        return y, *pull_back(dy)

    *actual, dgain = run(x, weights, params, np.ones(72, np.float32))
    expected = oracle.experts(x, ids, weights, params, dy)
    assert_close(actual, list(expected.values()), "bfloat16")
    # Scaling a column of the activation is scaling a row of every expert's wo.
    assert_close(
        dgain, np.nansum(oracle.wide(params.wo) * expected["dparams"].wo, (0, 2)), "bfloat16"
    )


@pytest.mark.memcheck
@each("separate_gate", joined=False, separate=True)
def test_float32_parameters_get_gradients_that_were_never_rounded(separate_gate, backend):
    case = Case(bias=True, separate_gate=separate_gate)
    x, ids, weights, params, dy = case.operands()
    actual = case.run(x, ids, weights, jax.tree.map(np.float32, params), dy)
    assert_close(actual, oracle.experts(x, ids, weights, params, dy), "bfloat16")
    for gradient in jax.tree.leaves(actual["dparams"]):
        assert gradient.dtype == np.float32 and np.any(gradient != gradient.astype("bfloat16"))


@pytest.mark.memcheck
def test_passes_over_windows_of_the_rows_add_up_to_the_whole(backend):
    case = Case(dtype="float16", bias=True)
    operands = case.operands()

    @jax.jit
    def in_rounds(x, ids, weights, params, dy, starts):
        plan = te.permute(x, ids, case.num_experts)[2]
        spec = ExpertsSpec(activation=te.SwiGLU(), call=Call.here("test"))
        params = prepare(params, x.dtype, spec)
        y, grads = None, Gradients()
        for start in starts:
            batch = Batch(x, weights, plan.window(start, 250), None)
            y, kept = batch.forward(spec, params, None, keep=True, into=y)
            grads = batch.backward(spec, params, None, kept, dy, into=grads)
        return [y, grads.x, grads.weights, te.ExpertParams(*jax.tree.leaves(grads.params))]

    expected = list(oracle.experts(*operands).values())
    assert_close(in_rounds(*operands, np.int32([0, 250])), expected, case.dtype)


@each(
    rows=Case(tokens=38_000, top_k=8, num_experts=2, hidden_size=7168, expert_size=8),
    weights=Case(tokens=64, top_k=8, num_experts=256, hidden_size=7168, expert_size=640),
)
def test_arrays_of_more_than_two_to_the_31_elements(case, fused_backend):
    """The last tokens go to the last expert, and so through the last rows and the last weights."""
    tail = dataclasses.replace(case, tokens=8, num_experts=1)
    operands = tail.operands(np.zeros((8, case.top_k), np.int32))

    @jax.jit
    def run(x, ids, weights, params, dy):
        def at_the_end(array, size):
            return jnp.pad(array, [(size - len(array), 0)] + [(0, 0)] * (array.ndim - 1))

        x, ids, weights, dy = (
            at_the_end(array, case.tokens) for array in (x, ids + case.num_experts - 1, weights, dy)
        )
        params = jax.tree.map(lambda array: at_the_end(array, case.num_experts), params)
        results = value_and_grads(x, ids, weights, params, dy)
        return jax.tree.map(lambda array: array[-1 if array.ndim == 3 else -8 :], results)

    assert_close(run(*operands), oracle.experts(*operands), case.dtype)
