"""What `moe` adds to `route` and `experts`, on every backend."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from te_jax._src.core.call import Call
from te_jax._src.router.dense import exact_product
from tests.layer import oracle
from tests.layer.cases import (
    EVERY_OPTION,
    PLAIN,
    backend_fixture,
    each,
    jitted_step,
    normal,
    random_params,
    step,
)
from tests.support import assert_close, cuda_graph

backend = backend_fixture("cpu", "v2")
gpu_backend = backend_fixture("v2", "v2_portable")


def test_masked_tokens_change_nothing_even_if_they_are_nan(backend):
    params, x = random_params(EVERY_OPTION), normal(2, 6, 16)
    mask = np.arange(12).reshape(2, 6) % 4 != 1
    x[~mask] = np.nan
    actual = jax.device_get(jitted_step(x, params, EVERY_OPTION, mask))
    assert not actual["y"][~mask].any() and not actual["dx"][~mask].any()
    assert not actual["dparams"].selection_bias.any()
    actual["y"], actual["dx"] = actual["y"][mask], actual["dx"][mask]
    expected = jitted_step(x[mask], params, EVERY_OPTION)
    assert_close(actual, expected, "tf32" if backend == "v2" else "float32")

    nothing = jitted_step(x, params, EVERY_OPTION, np.zeros_like(mask))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(nothing))


def test_nan_in_one_token_reaches_no_other(backend):
    params, x = random_params(EVERY_OPTION), normal(9, 16)
    clean = jitted_step(x, params, EVERY_OPTION)
    x[0, 3] = np.nan
    spoiled = jitted_step(x, params, EVERY_OPTION)
    assert np.isnan(spoiled["y"][0]).all()
    np.testing.assert_array_equal(spoiled["y"][1:], clean["y"][1:])
    # The token's choice of experts moves the balance loss's gradient a little for all.
    assert_close(spoiled["dx"][1:], clean["dx"][1:], tolerance=0.01)


def test_the_router_learns_from_the_output_alone_as_a_dense_layer_would(backend):
    params, x = random_params(PLAIN), normal(4, 16)

    def dense(params):
        logits = x @ params.router
        weights = jax.nn.softmax(logits, where=logits >= jnp.sort(logits)[:, -2, None])
        gate, up = jnp.split(jnp.einsum("th,ehw->etw", x, params.experts.wi), 2, axis=-1)
        return jnp.einsum("te,etf,efh->th", weights, jax.nn.silu(gate) * up, params.experts.wo)

    def gradients(layer):
        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.grad(lambda params: jnp.sum(jnp.square(layer(params)))))(params)

    with te.config.grouped_gemm_backend("v1" if backend == "v2" else backend):
        actual = gradients(lambda params: te.moe(x, params, PLAIN)[0])
    assert np.all(actual.router != 0)
    assert_close(actual, gradients(dense))


@pytest.mark.parametrize("x_dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("router_dtype", ["bfloat16", "float32"])
def test_the_routers_product_rounds_neither_operand(x_dtype, router_dtype, backend):
    x, router = normal(40, 64, dtype=x_dtype), normal(64, 8, dtype=router_dtype)
    logits = jax.jit(exact_product, static_argnums=2)(x, router, Call.here("test"))
    assert_close(logits, oracle.wide(x) @ oracle.wide(router))


def test_no_product_of_a_bfloat16_layer_has_float32_operands():
    params, x = random_params(PLAIN, "float32"), normal(6, 16, dtype="bfloat16")
    with te.config.grouped_gemm_backend("auto"):
        text = jitted_step.lower(x, params, PLAIN).as_text()
    products = [
        line.split(" : ")[1].split("->")[0] for line in text.splitlines() if "dot_g" in line
    ]
    assert len(products) == 3 and not any("f32" in operands for operands in products)


def test_weights_are_cast_to_the_dtype_of_x_and_their_gradients_back(backend):
    params, x = random_params(PLAIN, "bfloat16"), normal(3, 5, 16, dtype="bfloat16")
    master = jax.tree.map(lambda array: array.astype(np.float32), params)
    actual = jitted_step(x, master, PLAIN)
    assert actual["y"].dtype == actual["dx"].dtype == x.dtype
    assert {leaf.dtype.name for leaf in jax.tree.leaves(actual["dparams"])} == {"float32"}
    assert_close(actual, jitted_step(x, params, PLAIN), "bfloat16")


@each("shape", one_token=(16,), no_tokens=(0, 3, 16))
def test_any_leading_axes(shape):
    results = jitted_step(normal(*shape), random_params(PLAIN), PLAIN)
    assert results["y"].shape == shape
    assert results["stats"].counts.sum() == 2 * np.prod(shape[:-1])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_init_moe_keeps_the_variance_of_its_input():
    config = dataclasses.replace(EVERY_OPTION, hidden_size=256, expert_size=64)
    params = te.init_moe(jax.random.key(0), config, jnp.bfloat16)
    assert params.experts.wi.shape == (8, 256, 128) and params.shared.wo.shape == (24, 256)
    for path, leaf in jax.tree.leaves_with_path(params):
        name = path[-1].name
        assert leaf.dtype == ("float32" if name == "selection_bias" else "bfloat16")
        if name in ("router", "wi", "wo", "shared_gate"):
            fan_in = leaf.shape[-min(leaf.ndim, 2)]
            assert np.var(np.float32(leaf)) * fan_in == pytest.approx(1, abs=0.25), name
        else:
            assert not np.any(leaf), name


@each("activation, width", gated=(lambda pre: pre[:, :8] * pre[:, 8:], 16), ungated=(jnp.tanh, 8))
def test_init_moe_finds_out_whether_a_callers_activation_is_gated(activation, width):
    params = random_params(dataclasses.replace(PLAIN, activation=activation))
    assert params.experts.wi.shape == (4, 16, width)


@each("tokens, quantization", bfloat16=(3000, None), fp8=(200, "fp8"))
def test_the_whole_step_is_one_cuda_graph_and_follows_new_routing(
    tokens, quantization, gpu_backend
):
    config = dataclasses.replace(EVERY_OPTION, expert_size=16, quantization=quantization)
    params = random_params(config, "bfloat16")
    first, second = (normal(tokens, 16, dtype="bfloat16", seed=seed) for seed in (1, 2))
    function = functools.partial(step, config=config)
    compiled = cuda_graph.compile_for_graphs(function, first, params)
    for _ in range(2):
        old = jax.device_get(compiled(first, params))
    new, kernels = cuda_graph.launches(compiled, second, params)
    assert [launch.kernel for launch in kernels if not launch.in_graph] == []
    assert any("RouteKernel" in launch.kernel for launch in kernels)
    assert np.any(old["stats"].counts != new["stats"].counts)
    with te.config.grouped_gemm_backend("cpu"), jax.default_device(jax.devices("cpu")[0]):
        expected = jitted_step(second, params, config)
    # Both sides round, and in FP8 a small difference can tip a coarse rounding.
    assert_close(new, expected, tolerance=0.04 if quantization else 0.012)
