"""Gradients that go wrong unseen, through narrow dtypes, unused rows and quantised weights."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.layer.cases import (
    EVERY_OPTION,
    PLAIN,
    backend_fixture,
    each,
    jitted_step,
    normal,
    random_params,
)
from tests.support import assert_close, relative_error

backend = backend_fixture("cpu", "v2")
X, PARAMS = normal(8, 16), random_params(PLAIN)
ROUNDED = te.ExpertParams(
    te.quantize(PARAMS.experts.wi, gated=True), te.quantize(PARAMS.experts.wo)
)
SERVED = dataclasses.replace(PARAMS, experts=ROUNDED)


def total(params, x=X, config=PLAIN, **options):
    return jnp.square(te.moe(x, params, config, **options)[0]).sum(dtype=jnp.float32)


@pytest.mark.usefixtures("on_cpu")
@each("activation", built_in="swiglu", callers=lambda h: h[:, ::2])
@each(
    "parallel",
    data=None,
    experts=te.ExpertParallel(data_axes=("data",)),
    fsdp=te.ExpertParallel(data_axes=("data",), fsdp_axes=("data",)),
)
def test_float32_parameters_gradients_are_summed_across_devices_in_float32(parallel, activation):
    config = dataclasses.replace(EVERY_OPTION, activation=activation)
    gradient = jax.jit(jax.grad(functools.partial(total, config=config, parallel=parallel)))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "ep"), (AxisType.Auto,) * 2, devices=cpus(4))):
        text = gradient.lower(random_params(config), X.astype(jnp.bfloat16)).as_text()
    sums = re.findall(r'"stablehlo.(?:all_reduce|reduce_scatter)"(?s:.*?)\^bb0\(%\w+: (\S+),', text)
    assert set(sums) == {"tensor<f32>"}
    gathers = re.findall(r"stablehlo.all_gather.* -> tensor<[\dx]+x(\w+)>", text)
    assert "f32" not in gathers and ("bf16" in gathers) == bool(parallel and parallel.fsdp_axes)


@each("quantization", plain=None, fp8="fp8")
@each("activation", built_in="swiglu", callers=lambda h: h[:, ::2])
@each("parallel", alone=None, fsdp=te.ExpertParallel(fsdp_axes="data", capacity_factor=None))
def test_float32_parameters_gradients_keep_bits_that_bfloat16_lacks(
    parallel, activation, quantization, backend
):
    config = dataclasses.replace(
        PLAIN, activation=activation, quantization=quantization, use_expert_bias=True
    )
    gradient = jax.jit(jax.grad(functools.partial(total, config=config, parallel=parallel)))
    device = jnp.zeros(()).devices()
    mesh = jax.make_mesh((1, 1), ("data", "ep"), (AxisType.Auto,) * 2, devices=list(device))
    with jax.set_mesh(parallel and mesh):
        sums = gradient(random_params(config), normal(64, 16, dtype="bfloat16")).experts
    for leaf in map(np.asarray, jax.tree.leaves(sums)):
        terms = leaf[leaf != 0]
        assert np.mean(terms != np.float32(terms.astype(jnp.bfloat16))) > 0.5


def cpus(count):
    return jax.devices("cpu")[:count]


@each("quantization", plain=None, fp8="fp8")
def test_a_float32_bias_gradient_is_summed_across_a_shard_map_in_float32(quantization):
    @jax.shard_map(
        mesh=jax.sharding.Mesh(cpus(2), ("x",)), in_specs=(P(), P("x")), out_specs=P("x")
    )
    def product(bias, x):
        w = jnp.ones((1, 16, 8), x.dtype)
        return te.grouped_gemm(x, w, [4], bias=bias, quantization=quantization)

    gradient = jax.jit(jax.grad(lambda *operands: product(*operands).sum(dtype=jnp.float32)))
    text = gradient.lower(normal(1, 8), X.astype(jnp.bfloat16)).as_text()
    assert re.findall(r"\^bb0\(%\w+: (\S+),", text) == ["tensor<f32>"]


def test_a_small_loss_reaches_the_router_through_float16_tokens(backend):
    config = te.MoEConfig(num_experts=64, hidden_size=8, expert_size=8, router=PLAIN.router)
    x, params = normal(70000, 8, dtype="float16"), random_params(config)
    gradient = jax.jit(jax.grad(lambda p, x: 1e-3 * te.moe(x, p, config)[1].balance_loss))
    assert (
        relative_error(gradient(params, x).router, gradient(params, np.float32(x)).router) < 0.002
    )


@each("operand, cotangent", large=(1e-3, 3e4), small=(30, 1e-8))
def test_float32_cotangents_of_a_float16_product_keep_their_range(operand, cotangent, backend):
    x, w = np.float16(operand * normal(4000, 16)), np.float16(operand * normal(2, 16, 2000))
    dy = cotangent * normal(4000, 2000)

    @jax.jit
    def gradients(x, w, dy):
        product = functools.partial(te.grouped_gemm, preferred_element_type=jnp.float32)
        return jax.vjp(lambda x, w: product(x, w, [4000, 0]), x, w)[1](dy)

    dx, dw = gradients(x, w, dy)
    assert relative_error(dx, dy @ np.float32(w[0]).T) < 0.002
    assert relative_error(dw[0], np.float32(x).T @ dy) < 0.002


@each("real", some=5, none=0)
def test_unused_rows_reach_no_parameter_of_a_callers_activation(real, backend):
    def loss(gain, params, x, mask):
        def activation(z):
            return gain * z / jnp.linalg.norm(z, axis=-1, keepdims=True)

        return total(params, x, dataclasses.replace(config, activation=activation), mask=mask)

    config = dataclasses.replace(PLAIN, activation="gelu", shared_expert_size=8)
    gradient, inputs = jax.jit(jax.grad(loss)), (normal(8), random_params(config))
    actual = gradient(*inputs, X, np.arange(8)[::-1] < real)
    assert_close(actual, gradient(*inputs, X[8 - real :], None), "tf32")


@each(
    "loss, wrt",
    moe=(total, SERVED),
    jitted=(jax.jit(total), SERVED),
    scanned=(lambda p: jax.lax.map(total, p).sum(), jax.tree.map(lambda a: a[None], SERVED)),
    rematerialised=(jax.checkpoint(total), SERVED),
    grouped_gemm=(lambda w: te.grouped_gemm(X, w, [2, 2, 2, 2]).sum(), ROUNDED.wi),
    dequantize=(lambda w: w.dequantize().sum(), ROUNDED.wi),
)
def test_differentiating_quantised_weights_is_an_error(loss, wrt):
    with pytest.raises(TypeError, match=r"have no gradient.*dtype=.*leave them out"):
        jax.eval_shape(jax.grad(loss), wrt)


def test_differentiating_through_quantize_is_an_error():
    with pytest.raises(TypeError, match=r'have no gradient.*quantization="fp8"'):
        jax.grad(lambda w: te.grouped_gemm(X, te.quantize(w), [8]).sum())(normal(1, 16, 8))


def test_quantised_weights_that_were_cast_are_an_error():
    cast = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), SERVED)
    with pytest.raises(TypeError, match=r"params.experts.wo must hold float8_e4m3fn values"):
        te.explain(total, cast, platform="cuda")


def test_an_optimiser_moves_only_what_is_trainable():
    config = dataclasses.replace(PLAIN, use_selection_bias=True)
    model = {
        "layers": [dataclasses.replace(SERVED, selection_bias=normal(4))],
        "gain": np.float32(1),
    }
    optimizer = optax.masked(optax.adamw(0.1, weight_decay=0.1), te.trainable)

    @jax.jit
    def step(model):
        def loss(model):
            stop = jax.lax.stop_gradient
            model = jax.tree.map(lambda a, on: a if on else stop(a), model, te.trainable(model))
            return model["gain"] * total(model["layers"][0], config=config)

        updates, _ = optimizer.update(jax.grad(loss)(model), optimizer.init(model), model)
        return optax.apply_updates(model, updates)

    moved = jax.tree.map(lambda old, new: bool(np.any(old != new)), model, step(model))
    assert moved == te.trainable(model)
    assert [path[-1] for path, on in jax.tree.leaves_with_path(moved) if on] == [
        jax.tree_util.DictKey("gain"),
        jax.tree_util.GetAttrKey("router"),
    ]


def of_x(x):
    return total(PARAMS, x)


def fp8_product(x):
    return te.grouped_gemm(x, PARAMS.experts.wi, [2, 2, 2, 2], quantization="fp8").sum()


@each("function", moe=of_x, jitted=jax.jit(of_x), fp8=fp8_product)
@each(
    "derivative",
    jvp=lambda f: lambda x: jax.jvp(f, [x], [x]),
    jitted_jvp=lambda f: jax.jit(lambda x: jax.jvp(f, [x], [x])),
    jacfwd=jax.jacfwd,
    hessian=jax.hessian,
    second_gradient=lambda f: jax.grad(lambda x: jax.grad(lambda x: f(x) ** 2)(x).sum()),
)
def test_other_derivatives_state_our_limit(derivative, function):
    with pytest.raises(
        TypeError, match=r"gradients_test.py:\d+ has only first-order, reverse-mode"
    ):
        derivative(function)(X)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.xfail(
    jax.__version_info__ >= (0, 12) and jax.default_backend() == "cpu",
    reason="on the CPU, JAX 0.12 needs twice the bound",
)
def test_the_backward_pass_holds_nothing_that_grows_as_slots_times_experts():
    config = dataclasses.replace(
        EVERY_OPTION, num_experts=1024, router=te.RouterConfig(top_k=64, score="sigmoid")
    )
    params = jax.eval_shape(lambda: te.init_moe(jax.random.key(0), config))
    compiled = jitted_step.lower(jax.ShapeDtypeStruct((512, 16), "f4"), params, config).compile()
    logits, rows = 512 * 1024 * 4, 512 * 64 * 16 * 4
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * logits + 8 * rows
