"""Replicas of a layer share one selection bias."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.flax_layers.layers import APIS, BIASED, RATE, X, by_name, random_params

pytestmark = [pytest.mark.usefixtures("on_cpu"), pytest.mark.parametrize("api", APIS)]

PARAMS = random_params(BIASED)


def bias_after(x):
    counts = te.moe(x, PARAMS, BIASED)[1].counts
    return te.update_selection_bias(PARAMS.selection_bias, counts, RATE)


def mesh(**sizes):
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return Mesh(np.reshape(devices, list(sizes.values())), tuple(sizes))


def pmap(function, axis_name="data"):
    return jax.pmap(function, axis_name, in_axes=(None, 0), devices=jax.devices("cpu")[:4])


def vmap(function):
    return jax.jit(jax.vmap(function, in_axes=(None, 0), axis_name="data"))


def shard_map(function, *, check_vma=True, axes=("data",), **sizes):
    return jax.jit(
        jax.shard_map(
            lambda variables, x: function(variables, x)[None],
            mesh=mesh(**sizes or {"data": 4}),
            in_specs=(P(), P(axes)),
            out_specs=P(axes),
            check_vma=check_vma,
        )
    )


def unchecked_shard_map(function, **options):
    return shard_map(function, check_vma=False, **options)


def biases(api, transform, **options):
    """The bias of each of four replicas after a step."""
    variables, step = api(BIASED, PARAMS, selection_bias_rate=RATE, **options)
    return transform(lambda *inputs: by_name(step(*inputs)[1])["selection_bias"])(variables, X)


def assert_one_bias(biases):
    np.testing.assert_array_equal(biases, np.stack([bias_after(X)] * len(biases)))


@pytest.mark.parametrize("transform", [pmap, vmap, shard_map, unchecked_shard_map])
def test_axis_name_gives_one_bias(api, transform):
    assert_one_bias(biases(api, transform, axis_name="data"))


@pytest.mark.parametrize("transform", [pmap, vmap, shard_map, unchecked_shard_map])
def test_no_axes_means_no_replicas(api, transform):
    expected = np.stack([bias_after(x) for x in X])
    assert np.any(expected != bias_after(X))
    np.testing.assert_array_equal(biases(api, transform, axis_name=()), expected)


@pytest.mark.parametrize(
    ("axis_name", "check_vma"), [(["a", "b"], False), (("a", "b", "model"), True), (None, True)]
)
def test_several_axes(api, axis_name, check_vma):
    def transform(function):
        return shard_map(function, check_vma=check_vma, axes=("a", "b"), a=2, b=2, model=2)

    assert_one_bias(biases(api, transform, axis_name=axis_name))


def test_one_device_needs_no_axis_name(api):
    assert_one_bias(biases(api, lambda function: unchecked_shard_map(function, data=1)))


def with_own_variables(function):
    """Each device might hold a replica, or another stage of a pipeline."""
    return shard_map(lambda tree, x: function(jax.lax.pcast(tree, "data", to="varying"), x))


@pytest.mark.parametrize(
    "transform",
    [
        pmap,
        vmap,
        unchecked_shard_map,
        with_own_variables,
        pytest.param(lambda function: pmap(function, None), id="unnamed_pmap"),
        pytest.param(lambda function: pmap(jax.jit(function)), id="jit_in_pmap"),
    ],
)
def test_asks_for_axis_name_where_it_cannot_tell(api, transform):
    with pytest.raises(ValueError, match=r"cannot tell .* Give the layer axis_name"):
        biases(api, transform)


def test_axis_name_must_be_bound(api):
    with pytest.raises(ValueError, match=r"here are \['data'\]; got \('batch',\)"):
        biases(api, vmap, axis_name="batch")
