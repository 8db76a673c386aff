"""The dtypes of the layers' variables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import te_jax as te
from tests.flax_layers.layers import APIS, BIASED, FULL, X, by_name, random_params

pytestmark = pytest.mark.usefixtures("on_cpu")


def cast(tree, dtype):
    return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)


def assert_dtypes(variables, dtype):
    dtypes = {name: leaf.dtype for name, leaf in by_name(variables).items()}
    assert dtypes.pop("selection_bias") == jnp.float32
    assert set(dtypes.values()) == {np.dtype(dtype)}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
@pytest.mark.parametrize(
    ("given", "param_dtype"),
    [(jnp.bfloat16, jnp.float32), (jnp.float32, np.dtype("float16")), (jnp.bfloat16, None)],
)
def test_param_dtype_applies_to_given_params(api, array, given, param_dtype):
    params = jax.tree.map(array, cast(random_params(FULL), given))
    variables, _ = api(FULL, params, param_dtype=param_dtype)
    dtype = given if param_dtype is None else param_dtype
    assert_dtypes(variables, dtype)
    np.testing.assert_array_equal(by_name(variables)["wi"], params.experts.wi.astype(dtype))
    np.testing.assert_array_equal(by_name(variables)["selection_bias"], params.selection_bias)


def test_variables_from_takes_a_param_dtype():
    params = cast(random_params(FULL), jnp.bfloat16)
    shapes = jax.eval_shape(lambda: params)
    for owner in te.linen.MoE, te.linen.MoE(FULL, param_dtype=jnp.float16):
        assert_dtypes(owner.variables_from(params, param_dtype=jnp.float32), jnp.float32)
        assert_dtypes(owner.variables_from(shapes, param_dtype=jnp.float32), jnp.float32)
    assert_dtypes(te.linen.MoE.variables_from(params), jnp.bfloat16)


def test_variables_from_renames_leaves_that_are_not_arrays():
    labels = jax.tree.map(lambda _: "adam", random_params(BIASED))
    assert set(by_name(te.linen.MoE.variables_from(labels)).values()) == {"adam"}


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.float8_e4m3fn])
def test_other_dtypes_are_refused_at_once(dtype):
    params = random_params(BIASED)
    for make in (
        lambda: te.nnx.MoE(BIASED, params=params, param_dtype=dtype),
        lambda: te.nnx.MoE(BIASED, rngs=nnx.Rngs(0), param_dtype=dtype),
        lambda: te.linen.MoE(BIASED, param_dtype=dtype),
        lambda: te.linen.MoE.variables_from(params, param_dtype=dtype),
    ):
        with pytest.raises(TypeError, match="param_dtype must be bfloat16"):
            make()
    with pytest.raises(TypeError, match="parameter router must be bfloat16"):
        te.nnx.MoE(BIASED, params=cast(params, dtype), param_dtype=jnp.float32)


@pytest.mark.parametrize("api", APIS)
def test_a_bias_that_was_restored_in_bfloat16_loses_no_step(api):
    params = random_params(BIASED)
    params.selection_bias[:] = 0.75  # bfloat16's next values are 0.004 away.
    variables, step = api(BIASED, params)
    variables = cast(variables, jnp.bfloat16)
    counts = te.moe(X[0], cast(params, jnp.bfloat16), BIASED)[1].counts
    bias = by_name(jax.jit(step)(variables, X[0])[1])["selection_bias"]
    assert bias.dtype == jnp.float32
    assert np.any(bias != 0.75)
    np.testing.assert_allclose(bias, 0.75 + 1e-3 * np.sign(counts.mean() - counts), rtol=1e-6)


def test_an_update_leaves_the_callers_array_alone():
    params = random_params(BIASED)
    layer = te.nnx.MoE(BIASED, params=params)
    layer(X, update_bias=True)
    np.testing.assert_array_equal(params.selection_bias, random_params(BIASED).selection_bias)
    assert np.any(layer.selection_bias[...] != params.selection_bias)
