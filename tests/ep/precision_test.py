"""Sums over many rounds or chunks are as accurate as those of one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from tests.ep.layers import CONFIG, make_mesh
from tests.support import relative_error


def swiglu(pre):
    gate, up = jnp.split(pre, 2, axis=-1)
    return jax.nn.silu(gate) * up


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("param_dtype", "top_k", "activation", "options"),
    [
        ("bfloat16", 1, "swiglu", {"capacity_factor": 1 / 256}),
        ("float32", 1, "swiglu", {"capacity_factor": 1 / 256}),
        ("bfloat16", 3, "swiglu", {"capacity_factor": 1 / 100}),
        ("bfloat16", 1, swiglu, {"capacity_factor": 1 / 64}),
        ("bfloat16", 1, "swiglu", {"capacity_factor": None, "chunks": 16}),
        ("bfloat16", 64, "swiglu", {"capacity_factor": 1 / 64}),
    ],
)
def test_every_token_to_the_same_experts(param_dtype, top_k, activation, options, platform):
    config = dataclasses.replace(
        CONFIG,
        num_experts=max(8, top_k),
        router=te.RouterConfig(top_k=top_k, normalize=False, score="sigmoid"),
        activation=activation,
        use_expert_bias=True,
        separate_gate=top_k == 3,
    )
    params = te.init_moe(jax.random.key(0), config, jnp.bfloat16)
    params = dataclasses.replace(
        params, router_bias=20.0 * (jnp.arange(len(params.router.T)) < top_k)
    )
    rng = np.random.default_rng(0)
    x, dy = rng.normal(0.5, 1, (2, 4096 // top_k // 2 * 2, 32)).astype(jnp.bfloat16)

    def results(parallel, dtype, param_dtype):
        @jax.jit
        def step(x, experts, dy):
            def layer(x, experts):
                return te.moe(
                    x, dataclasses.replace(rest, experts=experts), config, parallel=parallel
                )[0]

            y, pull_back = jax.vjp(layer, x, experts)
            return jax.tree.leaves((y, pull_back(dy)))

        rest = jax.device_get(params)
        experts = jax.tree.map(lambda leaf: leaf.astype(param_dtype), rest.experts)
        return jax.device_get(step(x.astype(dtype), experts, dy.astype(dtype)))

    with jax.default_device(jax.devices("cpu")[0]):
        exact = results(None, "float32", "float32")
    devices = jax.devices(platform)[: 1 if top_k == 64 else 2]
    with jax.set_mesh(make_mesh(devices=devices, ep=len(devices))):
        many = results(te.ExpertParallel(**options), "bfloat16", param_dtype)
        one = results(te.ExpertParallel(capacity_factor=None), "bfloat16", param_dtype)
    for of_many, of_one, expected in zip(many, one, exact, strict=True):
        # It may cost one rounding more.
        assert relative_error(of_many, expected) < np.hypot(relative_error(of_one, expected), 0.002)
