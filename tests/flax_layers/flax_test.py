"""The NNX and Linen layers."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import te_jax as te
import te_jax.linen
import te_jax.nnx
from tests.flax_layers.layers import (
    APIS,
    BIASED,
    FULL,
    MASK,
    PLAIN,
    RATE,
    X,
    as_linen,
    assert_close,
    by_name,
    random_params,
)

pytestmark = pytest.mark.usefixtures("on_cpu")

LAYERS = 2


def test_both_have_the_same_variables():
    options = {"param_dtype": jnp.bfloat16}
    variables = jax.eval_shape(te.linen.MoE(FULL, **options).init, jax.random.key(0), X)
    assert variables == jax.eval_shape(
        lambda: as_linen(te.nnx.MoE(FULL, rngs=nnx.Rngs(0), **options))
    )
    experts = {"wi", "wo", "bi", "bo"}
    shared = {f"shared_{name}" for name in (*experts, "gate")}
    assert set(variables["params"]) == {"router", "router_bias"} | experts | shared
    assert variables["params"]["wi"].dtype == jnp.bfloat16
    assert variables["router_state"] == {"selection_bias": jax.ShapeDtypeStruct((4,), jnp.float32)}


def test_both_compute_te_moe_and_update_the_bias_when_asked():
    @jax.jit
    def run(params):
        expected = te.moe(X, params, FULL, mask=MASK)
        moved = te.update_selection_bias(params.selection_bias, expected[1].counts, RATE)
        module = te.linen.MoE(FULL, selection_bias_rate=RATE)
        layer = te.nnx.MoE(FULL, params=params, selection_bias_rate=RATE)
        pairs = []
        for update, bias in (False, params.selection_bias), (True, moved):
            result, state = module.apply(
                module.variables_from(params), X, MASK, update_bias=update, mutable="router_state"
            )
            pairs.append(((result, state["router_state"]["selection_bias"]), (expected, bias)))
            result = layer(X, MASK, update_bias=update)
            pairs.append(((result, layer.selection_bias[...]), (expected, bias)))
        return pairs, moved

    params = random_params(FULL)
    pairs, moved = run(params)
    assert np.any(moved != params.selection_bias)
    for actual, expected in pairs:
        assert_close(actual, expected)


def test_dtype_is_the_computations():
    y, _ = jax.eval_shape(lambda: te.nnx.MoE(PLAIN, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)(X))
    (z, _), _ = jax.eval_shape(
        te.linen.MoE(PLAIN, dtype=jnp.bfloat16).init_with_output, jax.random.key(0), X
    )
    assert y.dtype == z.dtype == jnp.bfloat16


def test_params_must_fit_the_config():
    with pytest.raises(ValueError, match=r"config needs .*selection_bias"):
        te.nnx.MoE(BIASED, params=random_params(PLAIN))
    with pytest.raises(TypeError, match="needs rngs"):
        te.nnx.MoE(PLAIN)
    with pytest.raises(TypeError, match="must be a MoEParams; got dict"):
        te.nnx.MoE(PLAIN, params={})


@pytest.fixture(scope="module")
def stacked():
    """Two layers' parameters, and a plain loop's gradients and updated biases as variables."""

    def loss(params):
        x, total, biases = X, 0, []
        for index in range(LAYERS):
            layer = jax.tree.map(lambda leaf, index=index: leaf[index], params)
            x, stats = te.moe(x, layer, BIASED)
            total += stats.balance_loss
            biases.append(te.update_selection_bias(layer.selection_bias, stats.counts, RATE))
        return x.sum() + total, jnp.stack(biases)

    params = random_params(BIASED, LAYERS)
    with jax.default_device(jax.devices("cpu")[0]):
        grads, biases = jax.jit(jax.grad(loss, has_aux=True))(params)
    return params, te.linen.MoE.variables_from(dataclasses.replace(grads, selection_bias=biases))


def test_linen_under_scan_and_remat(stacked):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return te.linen.MoE(BIASED, selection_bias_rate=RATE, name="moe")(x, update_bias=True)

    axes = {"params": 0, "router_state": 0}
    model = nn.scan(nn.remat(Block), axes, split_rngs={"params": True}, length=LAYERS)()
    params, expected = stacked
    variables = {k: {"moe": v} for k, v in te.linen.MoE.variables_from(params).items()}
    initial = jax.eval_shape(model.init, jax.random.key(0), X)
    assert jax.tree.map(np.shape, initial) == jax.tree.map(np.shape, variables)

    def loss(params):
        (y, stats), state = model.apply(variables | {"params": params}, X, mutable="router_state")
        return y.sum() + stats.balance_loss.sum(), state

    grads, state = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])
    assert_close({"params": grads["moe"], "router_state": state["router_state"]["moe"]}, expected)


def test_nnx_trains_under_scan_and_remat(stacked):
    params, expected = stacked
    model = nnx.vmap(lambda p: te.nnx.MoE(BIASED, params=p, selection_bias_rate=RATE))(params)
    before = as_linen(model)["params"]

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    @nnx.remat
    def forward(x, layer):
        return layer(x, update_bias=True)

    @nnx.jit
    def step(model, optimizer):
        def loss(model):
            y, stats = forward(X, model)
            return y.sum() + stats.balance_loss.sum()

        optimizer.update(model, nnx.grad(loss)(model))

    step(model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param))
    after = as_linen(model)
    assert_close(after | {"params": jax.tree.map(np.subtract, before, after["params"])}, expected)


def test_experts_are_annotated_and_run_in_parallel():
    parallel = te.ExpertParallel(axis="ep", data_axes=("fsdp",), fsdp_axes=("fsdp",))
    module = te.linen.MoE(PLAIN, parallel=parallel)
    specs = {"router": P(), "wi": P("ep", "fsdp", None), "wo": P("ep", None, "fsdp")}
    params = random_params(PLAIN)
    expected = jax.jit(te.moe, static_argnums=2)(X, params, PLAIN)

    with jax.set_mesh(Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("fsdp", "ep"))):
        variables = jax.eval_shape(module.init, jax.random.key(0), X)
        assert nn.get_partition_spec(variables)["params"] == specs
        layer = te.nnx.MoE(PLAIN, params=params, parallel=parallel)
        assert layer.wi[...].addressable_shards[0].data.shape == (2, 4, 8)
        assert nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(layer))) == specs
        assert_close(nnx.jit(lambda layer: layer(X))(layer), expected)


def test_orbax_carries_an_nnx_layer_to_nnx_and_to_linen(tmp_path):
    layer = te.nnx.MoE(FULL, params=jax.device_put(random_params(FULL)))
    fresh = te.nnx.MoE(FULL, params=jax.tree.map(jnp.zeros_like, random_params(FULL)))
    shapes = jax.eval_shape(te.linen.MoE(FULL).init, jax.random.key(0), X)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "nnx", nnx.state(layer))
        checkpointer.save(tmp_path / "linen", as_linen(layer))
        checkpointer.wait_until_finished()
        nnx.update(fresh, checkpointer.restore(tmp_path / "nnx", nnx.state(fresh)))
        zeros = jax.tree.map(jnp.zeros_like, shapes)
        variables = checkpointer.restore(tmp_path / "linen", zeros)
    expected = te.linen.MoE.variables_from(random_params(FULL))
    jax.tree.map(np.testing.assert_array_equal, as_linen(fresh), expected)
    jax.tree.map(np.testing.assert_array_equal, variables, expected)


@pytest.mark.parametrize(
    "mode",
    [
        functools.partial(jax.numpy_rank_promotion, "raise"),
        functools.partial(jax.numpy_dtype_promotion, "strict"),
        functools.partial(jax.enable_x64, True),
        functools.partial(jax.debug_nans, True),
        functools.partial(jax.enable_checks, True),
        jax.checking_leaks,
        jax.disable_jit,
    ],
    ids=["rank", "dtype", "x64", "nans", "checks", "leaks", "eager"],
)
def test_strict_and_debug_modes(mode):
    params = random_params(BIASED)
    options = {"param_dtype": jnp.float32, "selection_bias_rate": RATE}

    def run():
        module = te.linen.MoE(BIASED, **options)
        initial = [
            module.init(jax.random.key(0), X),
            as_linen(te.nnx.MoE(BIASED, rngs=nnx.Rngs(0))),
        ]
        steps = [api(BIASED, params, **options) for api in APIS]
        return initial, [step(variables, X) for variables, step in steps]

    with mode():
        initial, results = jax.jit(run)()
    y, stats = te.moe(X, params, BIASED)
    bias = te.update_selection_bias(params.selection_bias, stats.counts, RATE)
    for actual, variables in results:
        assert_close((actual, by_name(variables)["selection_bias"]), (y, bias))
    assert {leaf.dtype.name for leaf in jax.tree.leaves((initial, results))} == {"float32"}
