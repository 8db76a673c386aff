"""Leading axes, and `vmap` over examples as one call on all their tokens."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import te_jax as te
from tests.layer.cases import EVERY_OPTION, PLAIN, backend_fixture, each, normal, random_params
from tests.support import assert_close

backend = backend_fixture("cpu", "v2")
LOOP = "in a loop, once for each example"


def loss(params, x, mask=None, config=EVERY_OPTION, **options):
    y, stats = te.moe(x, params, config, mask=mask, **options)
    return jnp.square(y).sum(dtype=jnp.float32) + stats.balance_loss + stats.z_loss, (y, stats)


def over_examples(function):
    def total(params, *arrays):
        losses, rest = jax.vmap(functools.partial(function, params))(*arrays)
        return losses.sum(), rest

    return jax.grad(total, (0, 1), has_aux=True)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def test_route_and_experts_take_any_leading_axes(backend):
    @jax.jit
    def layer(x, logits, mask):
        routing = te.route(logits, PLAIN.router, mask=mask)
        return routing, te.experts(x, routing.expert_ids, routing.weights, experts)

    experts, mask = random_params(PLAIN).experts, np.arange(24) % 5 > 0
    flat = layer(normal(24, 16), normal(24, 4), mask)
    shaped = layer(
        normal(24, 16).reshape(2, 3, 4, 16),
        normal(24, 4).reshape(2, 3, 4, 4),
        mask.reshape(2, 3, 4),
    )
    assert shaped[0].expert_ids.shape == (2, 3, 4, 2) and shaped[1].shape == (2, 3, 4, 16)
    assert_close(jax.tree.map(lambda a, like: a.reshape(like.shape), shaped, flat), flat, "float32")
    one = layer(normal(24, 16)[1], normal(24, 4)[1], True)
    assert_close((one[0].weights, one[1]), (flat[0].weights[1], flat[1][1]), "tf32")


@each("parallel", alone=None, over_ranks=te.ExpertParallel(capacity_factor=1.0))
def test_statistics_are_each_examples_own_and_gradients_add_up(parallel, backend):
    dtype = "float16" if backend == "v2" else "float32"
    params, xs = random_params(EVERY_OPTION), normal(3, 6, 16, dtype=dtype)
    masks = np.arange(18).reshape(3, 6) % 4 > 0
    step = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    (dparams, dxs), rest = stack(step(params, *example) for example in zip(xs, masks, strict=True))
    expected = (jax.tree.map(lambda d: d.sum(0), dparams), dxs), rest

    devices = jax.devices(jax.config.jax_default_device.platform)[:2]
    with jax.set_mesh(
        jax.sharding.Mesh(devices, ("ep",), axis_types=(AxisType.Auto,)) if parallel else None
    ):
        merged = over_examples(functools.partial(loss, parallel=parallel))
        assert not any(LOOP in call.reason for call in te.explain(merged, params, xs, masks).calls)
        assert_close(
            jax.jit(merged)(params, xs, masks), expected, "tf32" if backend == "v2" else dtype
        )


@pytest.mark.usefixtures("on_cpu")
@each(
    "changes, wrap",
    plain=({}, lambda f: f),
    jit_and_remat=({}, lambda f: jax.jit(jax.checkpoint(f))),
    separate_fp8=({"separate_gate": True, "quantization": "fp8"}, lambda f: f),
    own_activation=({"activation": jnp.tanh}, lambda f: f),
)
def test_it_has_one_calls_steps_and_memory(changes, wrap):
    config = dataclasses.replace(
        EVERY_OPTION, hidden_size=128, expert_size=128, shared_expert_size=512, **changes
    )
    function = wrap(functools.partial(loss, config=config))
    inputs = random_params(config), normal(64, 2, 128)

    def cost(step):
        compiled = jax.jit(step).lower(*inputs).compile()
        steps = [(call.step, call.reason) for call in te.explain(step, *inputs).calls]
        return steps, compiled.memory_analysis().temp_size_in_bytes

    merged, one = cost(over_examples(function)), cost(jax.grad(function, (0, 1), has_aux=True))
    assert merged[0] == one[0]
    assert merged[1] < 1.1 * one[1]


def test_explain_says_where_a_vmap_is_a_loop(on_cpu):
    params, xs, gain = random_params(PLAIN), normal(3, 6, 16), jnp.ones(8)
    plain = functools.partial(loss, config=PLAIN)
    closing = dataclasses.replace(PLAIN, activation=lambda h: gain * h[:, ::2])
    for function, inputs in [
        (jax.vmap(jax.grad(plain, has_aux=True), (None, 0)), (params, xs)),
        (jax.vmap(plain), (stack([params] * 3), xs)),
        (jax.vmap(functools.partial(loss, config=closing), (None, 0)), (params, xs)),
    ]:
        (sort,) = (c for c in te.explain(function, *inputs).calls if c.step == "sort_slots")
        assert LOOP in sort.reason
