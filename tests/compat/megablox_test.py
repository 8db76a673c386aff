"""compat's `gmm`, against JAX's own megablox in Pallas's interpreter."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import megablox

import te_jax as te
from te_jax.compat.megablox import gmm
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("on_cpu")

SIZES = jnp.array([100, 0, 27, 129], jnp.int32)


def normal(*shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), dtype)


def test_the_signature_is_megabloxs():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(gmm) == parameters(megablox.gmm)


@pytest.mark.parametrize(
    ("dtype", "groups", "options"),
    [
        (jnp.bfloat16, 4, {}),
        (jnp.bfloat16, 4, {"preferred_element_type": jnp.bfloat16, "transpose_rhs": True}),
        (jnp.float32, 2, {"group_offset": np.int32(2)}),
        (jnp.float32, 3, {}),
    ],
)
def test_values_and_gradients(dtype, groups, options):
    shape = (groups, 256, 128) if options.get("transpose_rhs") else (groups, 128, 256)
    lhs, rhs = normal(256, 128, dtype=dtype), normal(*shape, dtype=dtype)

    def run(function):
        product = functools.partial(function, group_sizes=SIZES, interpret=True, **options)
        out, backward = jax.vjp(product, lhs, rhs)
        return out, backward(normal(*out.shape, dtype=out.dtype))

    ours, theirs = run(gmm), run(megablox.gmm)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    assert_close(ours, theirs)


def test_existing_out_keeps_the_other_groups_rows():
    sizes = jnp.array([50, 0, 27, 51], jnp.int32)
    operands = normal(128, 128), normal(2, 128, 128), sizes
    options = {"group_offset": jnp.int32(1), "existing_out": normal(128, 128), "interpret": True}
    assert_close(gmm(*operands, **options), megablox.gmm(*operands, **options))
    with pytest.raises(ValueError, match="existing_out must have the result's dtype"):
        gmm(*operands, jnp.bfloat16, **options)


@pytest.mark.parametrize("result", [jnp.float32, jnp.bfloat16])
def test_bfloat16_stays_on_wgmma(cuda_library, result):
    step = jax.value_and_grad(lambda lhs, rhs: gmm(lhs, rhs, SIZES, result).sum(), (0, 1))
    operands = normal(256, 128, dtype=jnp.bfloat16), normal(4, 128, 256, dtype=jnp.bfloat16)
    assert [c.kernel for c in te.explain(step, *operands, platform="cuda").calls] == ["wgmma"] * 3
