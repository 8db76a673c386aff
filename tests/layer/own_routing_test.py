"""Replaying and recording a layer's routing, and the balance loss of each sequence."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.layer.cases import EVERY_OPTION, backend_fixture, each, loss_of, normal, random_params
from tests.support import assert_close

backend = backend_fixture("cpu", "v2")
X, PARAMS = normal(4, 6, 16), random_params(EVERY_OPTION)
# The second sequence has no real token.
MASK = (np.arange(24).reshape(4, 6) % 5 > 0) & (np.arange(4) != 1)[:, None]

each_mesh = each(
    "axis_type, spec, parallel",
    auto=(AxisType.Auto, P(("data", "ep")), None),
    split_sequences=(AxisType.Explicit, P("data", "ep"), None),
    experts=(AxisType.Explicit, P("data"), te.ExpertParallel(data_axes=("data",))),
)


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("data", "ep"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])


@functools.partial(jax.jit, static_argnames=["config", "parallel"])
def step(x, ids=None, config=EVERY_OPTION, parallel=None):
    def loss(x, params):
        options = {"mask": MASK, "parallel": parallel, "expert_ids": ids, "return_routing": True}
        y, stats = te.moe(x, params, config, **options)
        return loss_of(y, stats), (y, stats)

    return jax.grad(loss, (0, 1), has_aux=True)(x, PARAMS)


def test_replaying_a_record_gives_the_same_values_and_gradients(backend):
    chosen = step(X)
    record = chosen[1][1].routing
    assert (record.expert_ids[~MASK] == -1).all() and (record.expert_ids[MASK] >= 0).all()
    assert_close(record.logits, MASK[..., None] * (X @ PARAMS.router + PARAMS.router_bias))
    assert np.all(chosen[0][1].router != 0)
    assert_close(step(X, record.expert_ids), chosen, "tf32" if backend == "v2" else "float32")
    assert te.moe(X, PARAMS, EVERY_OPTION)[1].routing is None


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "int64"])
def test_given_ids_may_repeat_or_be_unused(dtype, backend):
    logits = np.log(np.float32([[1, 2, 3, 4]] * 3))
    ids = np.array([[0, 3, 3], [1, 100, 2], [100, 100, 100]], dtype)

    @jax.jit
    def run(logits, ids):
        route = functools.partial(te.route, router=te.RouterConfig(top_k=3), expert_ids=ids)
        return route(logits), jax.grad(lambda logits: route(logits).weights[:, 0].sum())(logits)

    routing, gradient = run(logits, ids)
    assert routing.expert_ids.tolist() == [[0, 3, 3], [1, -1, 2], [-1, -1, -1]]
    assert routing.counts.tolist() == [1, 1, 1, 2]
    assert_close(routing.weights, [[1 / 9, 4 / 9, 4 / 9], [0.4, 0, 0.6], [0, 0, 0]])
    assert_close(routing.balance_loss, 4 * np.dot([1, 1, 1, 2], [0.1, 0.2, 0.3, 0.4]) / 3)
    assert_close(gradient, [[8 / 81, 0, 0, -8 / 81], [0, 0.24, -0.24, 0], [0, 0, 0, 0]])


def test_the_balance_loss_per_sequence_is_the_mean_over_those_with_tokens(backend):
    config = dataclasses.replace(EVERY_OPTION, balance_per_sequence=True)
    _, (_, stats) = step(X, config=config)
    _, (_, whole) = step(X)
    alone = jax.jit(lambda x, mask: te.moe(x, PARAMS, EVERY_OPTION, mask=mask)[1].balance_loss)
    mean = np.mean([alone(X[i], MASK[i]) for i in (0, 2, 3)])
    assert abs(mean - whole.balance_loss) > 0.01
    assert_close(stats, dataclasses.replace(whole, balance_loss=mean), "float32")


@pytest.mark.usefixtures("on_cpu")
@each_mesh
@each("replays", chosen=False, replayed=True)
def test_on_a_mesh(replays, axis_type, spec, parallel):
    config = dataclasses.replace(EVERY_OPTION, balance_per_sequence=True)
    ids = np.arange(72).reshape(4, 6, 3) % 7 if replays else None
    expected = jax.device_get(step(X, ids, config))
    with jax.set_mesh(mesh_of(axis_type)):
        x = jax.device_put(X, spec)
        actual = step(x, ids, config, parallel)
    assert_close(actual, expected, "float32")
    assert actual[1][1].routing.logits.sharding.is_equivalent_to(x.sharding, 3)


def test_route_keeps_sharded_leading_axes(on_cpu):
    route = jax.jit(functools.partial(te.route, router=EVERY_OPTION.router))
    expected = jax.device_get(route(normal(4, 6, 8)))
    for axis_type in AxisType.Auto, AxisType.Explicit:
        with jax.set_mesh(mesh_of(axis_type)):
            logits = jax.device_put(normal(4, 6, 8), P("data", "ep"))
            assert "all-gather" not in route.lower(logits).compile().as_text()
            assert_close(route(logits), expected, "float32")


def test_an_activation_must_hold_its_arrays_on_explicit_axes(on_cpu):
    def layer(gain, x):
        config = dataclasses.replace(EVERY_OPTION, activation=lambda h: gain * h[:, ::2])
        return te.moe(x, PARAMS, config)

    with (
        jax.set_mesh(mesh_of(AxisType.Explicit)),
        pytest.raises(TypeError, match=r"tree_util\.Partial"),
    ):
        jax.jit(layer)(jnp.ones(()), X)
