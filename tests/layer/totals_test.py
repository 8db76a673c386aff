"""`accumulate_gradients`, against gradients that JAX sums."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import te_jax as te
from tests.ep.layers import make_mesh
from tests.layer.cases import PLAIN, backend_fixture, each, loss_of, normal, random_params
from tests.support import assert_close

backend = backend_fixture("cpu", "v2", "v2_portable")

CONFIG = dataclasses.replace(PLAIN, use_expert_bias=True)
BATCHES = normal(3, 4, 6, 16)


def stacked_params(config=CONFIG, dtype="float32"):
    layers = [random_params(config, dtype, seed) for seed in range(2)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *layers)


def layer(x, params, totals, config=CONFIG, **options):
    return te.moe(x, params, config, totals=totals, **options)[0]


def squared(y):
    return jnp.square(y.astype(jnp.float32)).sum()


def once(params, totals, x, **options):
    return squared(layer(x, params, totals, **options))


def scanned(params, totals, x, **options):
    body = jax.checkpoint(lambda x, own: (layer(x, *own, **options), None))
    return squared(jax.lax.scan(body, x, (params, totals))[0])


def used_twice(params, totals, x):
    return squared(layer(layer(x, params, totals), params, totals))


def also_used_outside(params, totals, x):
    return once(params, totals, x) + once(params, None, -x) + squared(params.experts.wi)


def mapped(params, totals, x):
    return jax.vmap(jax.jit(once), (None, None, 0))(params, totals, x).sum()


def mapped_over_layers(params, totals, x):
    return jax.vmap(once, (0, 0, None))(params, totals, x).sum()


def mapped_over_biases(params, totals, x):
    def with_bias(bo):
        experts = dataclasses.replace(params.experts, bo=bo)
        return once(dataclasses.replace(params, experts=experts), totals, x)

    return jax.vmap(with_bias)(jnp.stack([params.experts.bo, -params.experts.bo])).sum()


def sometimes_skipped(params, totals, x):
    is_second = x[0, 0, 0] == BATCHES[1, 0, 0, 0]
    return jax.lax.cond(is_second, lambda: squared(x), lambda: once(params, totals, x))


def with_an_unused_output(params, totals, x):
    return te.moe(x, params, CONFIG, totals=totals)[1].z_loss + once(params, totals, x)


def half_frozen(params, totals, x):
    experts = dataclasses.replace(params.experts, wi=jax.lax.stop_gradient(params.experts.wi))
    return once(dataclasses.replace(params, experts=experts), totals, x)


def only_the_matrices(params, totals, x):
    ids, experts = (
        np.arange(24).reshape(4, 6, 1) % 4,
        te.ExpertParams(params.experts.wi, params.experts.wo),
    )
    own = totals and totals.experts
    return squared(te.experts(x, ids, np.ones(ids.shape, np.float32), experts, totals=own))


def own_activation(params, totals, x):
    config = dataclasses.replace(CONFIG, activation=_product_of_halves)
    return once(params, totals, x, config=config)


def _product_of_halves(pre):
    return jnp.tanh(pre[:, :8]) * pre[:, 8:]


def check(loss, params, batches=BATCHES, dtype="float32"):
    """Returns what `explain` says of the step."""
    step = functools.partial(te.accumulate_gradients, loss)

    @jax.jit
    def plainly(params, batches):
        values, each = jax.lax.map(lambda x: jax.value_and_grad(loss)(params, None, x), batches)
        return values, jax.tree.map(lambda terms: terms.sum(0), each)

    actual = jax.jit(step)(params, batches)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(actual)} == {"float32"}
    assert_close(
        actual, plainly(jax.tree.map(lambda a: a.astype(np.float32), params), batches), dtype
    )
    return str(te.explain(step, params, batches))


def is_in_place(report):
    return "adds to a total in place" in report and "not in place" not in report


@pytest.mark.parametrize(
    "loss",
    [
        used_twice,
        also_used_outside,
        with_an_unused_output,
        half_frozen,
        only_the_matrices,
    ],
)
def test_one_layer_however_it_is_used(loss, on_cpu):
    assert is_in_place(check(loss, random_params(CONFIG)))


@pytest.mark.parametrize("loss", [scanned, mapped_over_layers])
def test_stacked_layers(loss, on_cpu):
    assert is_in_place(check(loss, stacked_params()))


@pytest.mark.parametrize(
    "loss, why",
    [
        (mapped, "the examples of a vmap share"),
        (mapped_over_biases, "the examples of a vmap share"),
        (sometimes_skipped, "a layer that has them is in a cond"),
        (own_activation, "the experts are not fused"),
    ],
)
def test_where_it_cannot_be_in_place_it_is_right_and_explained(loss, why, on_cpu):
    assert f"not in place, since {why}" in check(loss, random_params(CONFIG))


@pytest.mark.memcheck
@each(
    "config",
    joined=dataclasses.replace(PLAIN, hidden_size=264, expert_size=136),
    separate_fp8=dataclasses.replace(
        PLAIN, hidden_size=200, expert_size=144, separate_gate=True, quantization="fp8"
    ),
)
def test_16_bit_weights_get_sums_that_were_never_rounded(config, backend):
    params, batches = (
        random_params(config, "bfloat16"),
        normal(3, 90, config.hidden_size, dtype="bfloat16"),
    )
    loss = functools.partial(once, config=config)
    step = jax.jit(functools.partial(te.accumulate_gradients, loss))
    (_, sums), (_, again) = step(params, batches), step(params, batches)
    jax.tree.map(np.testing.assert_array_equal, sums, again)

    wide = dataclasses.replace(params, experts=jax.tree.map(np.float32, params.experts))
    terms = [jax.jit(jax.grad(loss))(wide, None, x).experts for x in batches]
    assert_close(sums.experts, jax.tree.map(lambda *terms: sum(terms), *terms), "float32")


@each(
    "axis_type, sizes, parallel, why_not",
    rounds=(
        AxisType.Explicit,
        (4, 1),
        te.ExpertParallel(data_axes="other", capacity_factor=0.6, chunks=2),
        None,
    ),
    tensor=(AxisType.Auto, (2, 2), te.ExpertParallel(tensor_axes="other"), None),
    fsdp=(AxisType.Explicit, (2, 2), te.ExpertParallel(fsdp_axes="other"), "devices of ['other']"),
    data=(AxisType.Auto, (2, 1), None, "devices of ['ep']"),
)
def test_on_a_mesh(axis_type, sizes, parallel, why_not):
    config = dataclasses.replace(CONFIG, separate_gate=True)
    params = stacked_params(config)
    with jax.set_mesh(make_mesh(axis_type, ep=sizes[0], other=sizes[1])):
        params = jax.device_put(params, te.param_specs(params, parallel) if parallel else jax.P())
        report = check(functools.partial(scanned, config=config, parallel=parallel), params)
    assert why_not in report if why_not else is_in_place(report)


def test_a_vmap_of_whole_steps_keeps_their_sums_apart(on_cpu):
    params, step = random_params(CONFIG), functools.partial(te.accumulate_gradients, once)
    both = np.stack([BATCHES, -BATCHES])
    expected = jax.jit(lambda both: jax.lax.map(functools.partial(step, params), both))(both)
    assert_close(jax.jit(jax.vmap(step, (None, 0)))(params, both), expected)


def test_auxiliary_results_come_back_stacked(on_cpu):
    def loss(params, totals, x):
        y, stats = te.moe(x, params, CONFIG, totals=totals)
        return loss_of(y, stats), stats.counts

    (_, counts), _ = te.accumulate_gradients(loss, random_params(CONFIG), BATCHES, has_aux=True)
    np.testing.assert_array_equal(counts.sum(1), [48] * 3)


def test_bad_arguments():
    params = random_params(CONFIG)
    with pytest.raises(TypeError, match=r"totals\.experts\.wi must be Ref\{float32\[4, 16, 16\]\}"):
        jax.eval_shape(once, params, params, BATCHES[0])
    with pytest.raises(TypeError, match="totals must be a MoEParams; got ExpertParams"):
        jax.eval_shape(once, params, params.experts, BATCHES[0])
    with pytest.raises(TypeError, match="got a view of a Ref"):
        view = functools.partial(jax.tree.map, lambda total: total.at[:])
        te.accumulate_gradients(lambda p, totals, x: once(p, view(totals), x), params, BATCHES)
    with pytest.raises(TypeError, match="only floating-point arrays; got one of int32"):
        te.accumulate_gradients(once, {"step": np.int32(1)}, BATCHES)
