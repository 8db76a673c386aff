"""Prepared weights and totals in the Flax layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import te_jax as te
from tests.flax_layers.layers import PLAIN, X, assert_close, random_params

BATCHES = np.stack([X, -X])


def check(loss, params):
    def plain_total(params):
        return sum(loss(params, None, x) for x in BATCHES)

    step = functools.partial(te.accumulate_gradients, loss)
    assert_close(jax.jit(step)(params, BATCHES)[1], jax.jit(jax.grad(plain_total))(params))
    assert "adds to a total in place" in str(te.explain(step, params, BATCHES))


def test_linen_layers_under_scan_and_remat():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, ready, totals):
            return te.linen.MoE(PLAIN, name="moe")(x, prepared=ready, totals=totals)[0], None

    model = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True})()
    stacked = random_params(PLAIN, 3)
    ready = te.prepare(stacked, PLAIN, jnp.float32)

    def loss(params, totals, x):
        return jnp.square(
            model.apply({"params": params}, x, ready, totals and totals["moe"])[0]
        ).sum()

    check(loss, {"moe": te.linen.MoE.variables_from(stacked)["params"]})


def test_an_nnx_layer():
    layer = te.nnx.MoE(PLAIN, params=random_params(PLAIN))
    graphdef, state = nnx.split(layer)
    ready = te.prepare(layer.to_params(), PLAIN, jnp.float32)

    def loss(state, totals, x):
        return jnp.square(nnx.merge(graphdef, state)(x, prepared=ready, totals=totals)[0]).sum()

    check(loss, state)
