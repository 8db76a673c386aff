"""Small layers and inputs, and one way to call both Flax APIs."""

import dataclasses

import jax
import numpy as np
from flax import nnx

import te_jax as te
import te_jax.linen
import te_jax.nnx

RATE = 0.01
PLAIN = te.MoEConfig(num_experts=4, hidden_size=8, expert_size=4, router=te.RouterConfig(top_k=2))
BIASED = dataclasses.replace(
    PLAIN, router=te.RouterConfig(top_k=2, score="sigmoid"), use_selection_bias=True
)
FULL = dataclasses.replace(
    BIASED, use_expert_bias=True, use_router_bias=True, shared_expert_size=6, use_shared_gate=True
)
X = np.random.default_rng(0).normal(size=(4, 6, 8)).astype(np.float32)
MASK = np.arange(24).reshape(4, 6) % 5 > 0


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


def random_params(config, *stack):
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(lambda: te.init_moe(jax.random.key(0), config))
    return jax.tree.map(lambda s: rng.normal(0, 0.3, (*stack, *s.shape)).astype(s.dtype), shapes)


def as_linen(layer):
    """An NNX layer's state in the form of Linen's variables."""
    params, state = map(nnx.to_pure_dict, nnx.state(layer, nnx.Param, te.nnx.RouterState))
    return {"params": params, "router_state": state}


def nnx_layer(config, params, **options):
    """The layer's variables, and `step(variables, x) -> (y, variables with an updated bias)`."""
    graphdef, state = nnx.split(te.nnx.MoE(config, params=params, **options))

    def step(state, x):
        layer = nnx.merge(graphdef, state, copy=True)
        return layer(x, update_bias=True)[0], nnx.state(layer)

    return state, step


def linen_layer(config, params, **options):
    """The same for Linen."""
    module = te.linen.MoE(config, **options)

    def step(variables, x):
        (y, _), state = module.apply(variables, x, update_bias=True, mutable="router_state")
        return y, variables | state

    return module.variables_from(params), step


def by_name(variables):
    """Either API's variables as one dictionary of arrays."""
    if isinstance(variables, nnx.State):
        return nnx.to_pure_dict(variables)
    return variables["params"] | variables["router_state"]


APIS = [nnx_layer, linen_layer]
