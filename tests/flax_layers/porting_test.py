"""The layers in a model that is already written: its gate, its initialiser and its routing."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import te_jax as te
from tests.flax_layers.layers import FULL, PLAIN, RATE, X, as_linen, assert_close, random_params

pytestmark = pytest.mark.usefixtures("on_cpu")

SEPARATE = dataclasses.replace(FULL, separate_gate=True)


def new_nnx(config, **options):
    return as_linen(te.nnx.MoE(config, rngs=nnx.Rngs(0), **options))["params"]


def new_linen(config, **options):
    return te.linen.MoE(config, **options).init(jax.random.key(0), X)["params"]


both = pytest.mark.parametrize("new", [new_nnx, new_linen])


@both
@pytest.mark.parametrize("kernel_init", [None, nn.initializers.uniform()], ids=["default", "own"])
def test_a_separate_gate_starts_as_the_joined_ones_halves(new, kernel_init):
    expected, separate = jax.device_get(
        jax.jit(lambda: [new(config, kernel_init=kernel_init) for config in (FULL, SEPARATE)])()
    )
    for name in "wi", "bi", "shared_wi", "shared_bi":
        expected[f"{name}_gate"], expected[f"{name}_up"] = np.split(expected.pop(name), 2, axis=-1)
    assert_close(separate, expected)
    assert np.all(separate["wi_gate"] != separate["wi_up"])
    assert np.all(separate["wi_gate"][0] != separate["wi_gate"][1])


@both
@pytest.mark.parametrize("activation", ["swiglu", "relu"])
def test_kernel_init_sees_one_matrix_at_a_time(new, activation):
    def fans(key, shape, dtype):
        fan_in, fan_out = shape
        return jnp.full(shape, 10 * fan_in + fan_out, dtype)

    config = dataclasses.replace(FULL, activation=activation)
    params = jax.jit(lambda: new(config, kernel_init=fans, param_dtype=jnp.float16))()
    assert {leaf.dtype.name for leaf in params.values()} == {"float16"}
    kernels = {
        "router": 84,
        "wi": 84,
        "wo": 48,
        "shared_wi": 86,
        "shared_wo": 68,
        "shared_gate": 81,
    }
    values = {name: np.unique(np.asarray(value)).item() for name, value in params.items()}
    assert values == dict.fromkeys(params, 0) | kernels


@both
@pytest.mark.parametrize(
    ("kernel_init", "message"),
    [
        (0.02, "must be a function"),
        (nn.with_logical_partitioning(nn.initializers.zeros, ("a", "b")), "as logical_axes"),
        (nnx.with_partitioning(nn.initializers.zeros, ("a", "b")), "as logical_axes"),
        (lambda *_: np.zeros(3), r"the shape \(8, 4\); got \(3,\)"),
    ],
)
def test_a_bad_kernel_init_is_named(new, kernel_init, message):
    with pytest.raises((TypeError, ValueError), match=f"kernel_init .*{message}"):
        jax.eval_shape(lambda: new(PLAIN, kernel_init=kernel_init))


@pytest.mark.parametrize("config", [PLAIN, FULL, SEPARATE])
def test_params_make_the_round_trip(config):
    params = random_params(config)
    boxed = te.linen.MoE(config, logical_axes={"experts": "exp"}).variables_from(params)
    assert boxed["params"]["wo"].names == ("exp", None, None)
    for result in (
        te.nnx.MoE(config, params=params).to_params(),
        te.linen.MoE.params_from(te.linen.MoE.variables_from(params)),
        te.linen.MoE.params_from(boxed),
    ):
        jax.tree.map(np.testing.assert_array_equal, result, params)


def test_params_from_wants_one_layers_variables():
    params = te.linen.MoE.variables_from(random_params(SEPARATE))["params"]
    with pytest.raises(ValueError, match='must have the collection "params"'):
        te.linen.MoE.params_from(params)
    with pytest.raises(ValueError, match=r"one MoE layer's.* got \['moe'\]"):
        te.linen.MoE.params_from({"params": {"moe": params}})
    del params["bi_up"]
    with pytest.raises(ValueError, match="one MoE layer's"):
        te.linen.MoE.params_from({"params": params})


def test_both_replay_a_routing_and_balance_its_load():
    ids = np.broadcast_to(np.array([3, 1], np.uint8), (4, 6, 2))
    routing = {"expert_ids": ids, "return_routing": True}

    @jax.jit
    def run(params):
        module = te.linen.MoE(SEPARATE, selection_bias_rate=RATE)
        linen, state = module.apply(
            module.variables_from(params), X, update_bias=True, mutable="router_state", **routing
        )
        layer = te.nnx.MoE(SEPARATE, params=params, selection_bias_rate=RATE)
        results = [
            (linen, state["router_state"]["selection_bias"]),
            (layer(X, update_bias=True, **routing), layer.selection_bias[...]),
        ]
        return results, te.moe(X, params, SEPARATE, **routing)

    params = random_params(SEPARATE)
    results, expected = run(params)
    np.testing.assert_array_equal(expected[1].routing.expert_ids, ids)
    bias = params.selection_bias + RATE * np.array([1, -1, 1, -1])
    assert_close(results, [(expected, bias)] * 2)
