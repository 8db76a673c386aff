"""compat's implementation for the real tokamax, against tokamax's own reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
import tokamax

import te_jax as te
from te_jax.compat.tokamax import ragged_dot
from tests.support import assert_close

OURS = [ragged_dot]
SIZES = jnp.array([10, 0, 27, 20], jnp.int32)  # Seven rows belong to no group.


def normal(*shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape) / 4, dtype)


def numbers(contracting, groups):
    return jax.lax.RaggedDotDimensionNumbers((contracting, ([], [])), [0], groups)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (tokamax.ragged_dot, {}),
        (tokamax.ragged_dot, {"preferred_element_type": jnp.float32, "precision": "highest"}),
        (tokamax.ragged_dot, {"activation": jax.nn.silu, "zero_initialize": True}),
        (tokamax.ragged_dot, {"group_sizes": tokamax.RaggedDotGroupSizes(SIZES, 64)}),
        (tokamax.ragged_dot_general, {"ragged_dot_dimension_numbers": numbers(([1], [2]), [0])}),
    ],
)
def test_values_and_gradients(function, options, dtype):
    @functools.partial(jax.jit, static_argnums=0)
    def run(implementation, lhs, rhs):
        given = {"group_sizes": SIZES, "implementation": implementation} | options
        out, backward = jax.vjp(functools.partial(function, **given), lhs, rhs)
        return out, backward(normal(*out.shape, dtype=out.dtype))

    operands = normal(64, 32, dtype=dtype), normal(4, 32, 32, dtype=dtype)
    ours, theirs = run(tuple(OURS), *operands), run("xla", *operands)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    assert_close(ours, theirs)


@pytest.mark.parametrize("gate", ["silu", "gelu", "gelu_tanh"])
def test_a_gated_activation(gate):
    operands = normal(64, 32), normal(4, 32, 48), SIZES
    run = functools.partial(tokamax.ragged_dot, *operands, fuse_gateup_activation=gate)
    assert_close(run(implementation=OURS), run(implementation="xla"))


def test_a_group_offset():
    lhs, rhs = normal(64, 32), normal(4, 32, 48)
    ours = tokamax.ragged_dot(lhs, rhs[2:], SIZES, group_offset=jnp.array([2]), implementation=OURS)
    assert_close(ours, tokamax.ragged_dot(lhs, rhs.at[:2].set(0), SIZES, implementation="xla"))


def test_what_is_not_covered_goes_to_the_next_implementation():
    lhs = normal(64, 32)
    for rhs, form, message in [
        (normal(64, 8), numbers(([0], [0]), []), "replace_ragged_dot"),
        (qwix.quantize(normal(4, 32, 8), jnp.int8), numbers(([1], [1]), [0]), "te_jax.quantize"),
    ]:
        run = functools.partial(tokamax.ragged_dot_general, lhs, rhs, SIZES, form)
        with pytest.raises(NotImplementedError, match=message):
            run(implementation=OURS)
        np.testing.assert_array_equal(run(implementation=[*OURS, "xla"]), run(implementation="xla"))


@pytest.mark.parametrize("result", [None, jnp.float32])
def test_bfloat16_stays_on_wgmma(result):
    def loss(lhs, rhs):
        out = tokamax.ragged_dot(lhs, rhs, SIZES, None, result, implementation=OURS)
        return out.astype(jnp.float32).sum()

    operands = normal(64, 32, dtype=jnp.bfloat16), normal(4, 32, 48, dtype=jnp.bfloat16)
    calls = te.explain(jax.value_and_grad(loss, (0, 1)), *operands, platform="cuda").calls
    assert [call.kernel for call in calls] == ["wgmma"] * 3
