"""Rounding to MXFP4 and INT4, and their stored layout."""

import dataclasses
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from tests.layer.cases import normal
from tests.serving.cases import VALUES, decoded, each_format, random_blocks, random_weights

from_blocks = te.QuantizedWeights.from_blocks


@each_format
def test_a_checkpoints_blocks_go_in_and_come_out(format):
    blocks = random_blocks(format, 2, 96, 5)
    weights = from_blocks(*blocks, format=format)
    assert (weights.shape, weights.format) == ((2, 96, 5), format)
    np.testing.assert_array_equal(weights.dequantize(), decoded(format, *blocks))
    jax.tree.map(np.testing.assert_array_equal, weights.to_blocks(), blocks)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(weights)) <= 0.6 * 2 * 96 * 5


def test_the_stored_layout_stays():
    codes = np.array([k % 16 if k < 16 else 31 - k for k in range(32)], np.uint8)
    values = np.stack([codes[0::2] | codes[1::2] << 4, np.zeros(16, np.uint8)])
    words, scales = jax.tree.leaves(from_blocks(values, np.uint8([[3], [4]]), format="mxfp4"))
    assert words.tolist() == [[0x6E917F80, 0x4CB35DA2, 0x2AD53BC4, 0x08F719E6, 0, 0, 0, 0]]
    assert scales.tolist() == [[3, 4]]


@each_format
def test_values_that_the_format_holds_survive(format):
    rng = np.random.default_rng(0)
    # Groups of only small values too, and for INT4 negative scales.
    limits = np.abs(VALUES[format]).repeat(8)
    groups = [rng.choice(VALUES[format][np.abs(VALUES[format]) <= top], 32) for top in limits]
    scales = 2.0 ** rng.integers(-40, 40, len(groups))
    if format == "int4":
        scales *= normal(len(groups), dtype=jnp.bfloat16).astype(np.float64)
    w = (np.stack(groups, 1) * scales).astype(np.float32)
    np.testing.assert_array_equal(te.quantize(w, format=format).dequantize(), w)


def test_mxfp4_rounds_as_ocp_says():
    w = np.concatenate([normal(32, 40), np.linspace(-7.75, 7.75, 64).reshape(32, 2)], 1)
    w = np.concatenate([w, np.arange(32)[:, None] / 4], 1).astype(np.float32)  # Every tie
    scale = 2 ** (np.floor(np.log2(np.abs(w).max(0))) - 2)
    expected = (w / scale).clip(-6, 6).astype(jnp.float4_e2m1fn).astype(np.float32) * scale
    np.testing.assert_array_equal(te.quantize(w, format="mxfp4").dequantize(), expected)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_int4_rounds_to_the_nearest_of_seven_steps(dtype):
    w = normal(32, 40, dtype=dtype)
    rounded = te.quantize(w, format="int4")
    scales = np.asarray(rounded.to_blocks()[1])[:, 0]
    assert scales.dtype == (jnp.float16 if dtype == jnp.float16 else jnp.bfloat16)
    np.testing.assert_allclose(scales.astype(float), np.abs(w).max(0).astype(float) / 7, 2**-8)
    assert (np.abs(rounded.dequantize() - w) <= 0.50001 * scales.astype(float)).all()


@each_format
def test_a_value_that_is_not_finite_spoils_just_its_group(format):
    w = normal(64, 3)
    w[3, 0], w[40, 1] = np.nan, np.inf
    spoiled = np.array([[True, False, False], [False, True, False]]).repeat(32, 0)
    np.testing.assert_array_equal(np.isnan(te.quantize(w, format=format).dequantize()), spoiled)


@each_format
@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax.*")
def test_every_container_keeps_them(format, tmp_path, on_cpu):
    import orbax.checkpoint as ocp

    weights, expected = random_weights(format, 2, 32, 3)
    target = jax.tree.map(jnp.zeros_like, weights)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "stored", {"w": weights})
        checkpointer.wait_until_finished()
        copies = [checkpointer.restore(tmp_path / "stored", {"w": target})["w"]]
    copies.append(pickle.loads(pickle.dumps(weights)))
    copies.append(flax.serialization.from_bytes(target, flax.serialization.to_bytes(weights)))
    exported = jax.export.export(jax.jit(lambda w: w), platforms=["cpu"])(weights)
    copies.append(jax.export.deserialize(exported.serialize()).call(weights))
    for copy in copies:
        assert copy.format == format
        np.testing.assert_array_equal(copy.dequantize(), expected)


def test_bad_arguments_are_named():
    values, scales = random_blocks("mxfp4", 64, 4)
    weights = from_blocks(values, scales, format="mxfp4")
    cut = dataclasses.replace(weights, _scales=weights._scales[:, :3])
    for error, message, call in [
        (ValueError, "one of fp8, mxfp4, int4; got 'nf4'", lambda: te.quantize(1.0, format="nf4")),
        (ValueError, "multiple of 32; got 48", lambda: te.quantize(normal(48, 2), format="int4")),
        (TypeError, "With INT4, w must be", lambda: te.quantize(values, format="int4")),
        (TypeError, "values must be uint8", lambda: from_blocks(values / 2, scales, format="int4")),
        (TypeError, "bfloat16 or float16; got", lambda: from_blocks(values, scales, format="int4")),
        (ValueError, r"shape \[4, 2\]", lambda: from_blocks(values, scales.T, format="mxfp4")),
        (ValueError, r"scales must have shape \[2, 4\]", cut.dequantize),
        (ValueError, "quantised with K=64", jax.tree.map(lambda a: a[:1], weights).dequantize),
        (TypeError, "must hold uint32", jax.tree.map(lambda a: a * 1.0, weights).dequantize),
    ]:
        with pytest.raises(error, match=message):
            call()
