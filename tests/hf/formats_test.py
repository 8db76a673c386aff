"""Quantised checkpoints from compressed-tensors (see make_quantized.py), and saving into them."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import te_jax as te
from te_jax.hf import load_moe, save_moe
from tests.hf.folders import CHECKPOINTS, FAMILIES, QUANTIZED, copy, take_tensors
from tests.serving.cases import expanded
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("on_cpu")

# Each with the relative error of rounding normal numbers to it, rounded up.
FORMATS = {"int4": 0.12, "mxfp4": 0.13, "fp8_tensor": 0.03, "fp8_channel": 0.03, "fp8_block": 0.03}
SOURCES = {QUANTIZED / name: error for name, error in FORMATS.items()}
SOURCES[CHECKPOINTS / "gpt_oss_mxfp4"] = FORMATS["mxfp4"]
each_source = pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_those_that_the_formats_writer_expands(name):
    config, params = load_moe(QUANTIZED / name, 1, separate_gate=True)
    assert (config.quantization == "fp8") == (name in ("fp8_tensor", "fp8_block"))
    expected = np.load(QUANTIZED / name / "expected.npz")
    for key, weights in zip(expected, [*params.experts.wi, params.experts.wo], strict=True):
        weights = weights.dequantize(jnp.bfloat16) if config.quantization else weights
        assert weights.dtype == jnp.bfloat16
        np.testing.assert_array_equal(np.float32(weights[1]), expected[key])


def assert_kept_in_4_bits(source, format, **options):
    config, params = load_moe(source, 1, dtype="stored", **options)
    expected_config, expected = load_moe(source, 1, dtype=jnp.float32, **options)
    assert config == expected_config and params.experts.wo.format == format
    like = jax.eval_shape(lambda: te.quantize_experts(expected, config, format=format))
    assert jax.tree.structure(params) == jax.tree.structure(like)
    jax.tree.map(np.testing.assert_array_equal, expanded(params, jnp.float32), expected)


@pytest.mark.parametrize("separate_gate", [False, True])
@pytest.mark.parametrize(
    "source",
    [QUANTIZED / "int4", QUANTIZED / "mxfp4", CHECKPOINTS / "gpt_oss_mxfp4"],
    ids=lambda path: path.name,
)
def test_4_bit_weights_can_stay_as_they_are_stored(source, separate_gate):
    assert_kept_in_4_bits(source, source.name.split("_")[-1], separate_gate=separate_gate)


def with_int4_scales(tmp_path, change):
    folder = copy(QUANTIZED / "int4", tmp_path)
    tensors = take_tensors(folder)
    tensors |= {k: change(v).copy() for k, v in tensors.items() if k.endswith("_scale")}
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_int4_stays_with_a_float32_scale_for_each_output(tmp_path):
    assert_kept_in_4_bits(with_int4_scales(tmp_path, lambda s: np.float32(s[:, :1])), "int4")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.repeat(2, axis=1), "a scale for each 16 weights"),
        (lambda s: np.float32(s) * np.float32(1.001), "scales of over 16 bits"),
    ],
)
def test_int4_that_cannot_stay_is_refused(tmp_path, change, message):
    with pytest.raises(NotImplementedError, match=f'{message}.* leaving out dtype="stored"'):
        load_moe(with_int4_scales(tmp_path, change), 1, dtype="stored")


def test_kimi_keeps_its_quantization_beside_its_language_model(tmp_path):
    text_config = json.loads((QUANTIZED / "int4/config.json").read_text())
    folder = copy(QUANTIZED / "int4", tmp_path, text_config=text_config, quantization_config=None)
    jax.tree.map(
        np.testing.assert_array_equal, load_moe(folder, 1), load_moe(QUANTIZED / "int4", 1)
    )
    text_config["quantization_config"]["quant_method"] = "awq"
    (folder / "config.json").write_text(json.dumps({"text_config": text_config}))
    with pytest.raises(NotImplementedError, match=r"quantized with awq\. "):
        load_moe(folder, 1)


def test_deepseek_v4_has_fp4_experts_and_an_fp8_shared_one(tmp_path):
    """Its own writer is not public, so this renames the tensors of compressed-tensors."""
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "n_routed_experts": 2}
    changes = {"num_experts_per_tok": 2, "expert_dtype": "fp4", "quantization_config": quantization}
    folder = copy(FAMILIES / "deepseek_v4", tmp_path, **sizes, **changes)
    tensors = {"gate.bias": np.zeros(2, np.float32)}
    for key, values in take_tensors(copy(QUANTIZED / "mxfp4", tmp_path)).items():
        key = key.removeprefix("model.layers.1.mlp.")
        for theirs, ours in ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"):
            key = key.replace(theirs, ours)
        if key.endswith("_packed"):
            tensors[key.removesuffix("_packed")] = values.view(np.int8)
        elif key.endswith("_scale"):
            tensors[key.replace("weight_scale", "scale")] = values.view(jnp.float8_e8m0fnu)
        else:
            tensors[key] = values
    for name, shape in ("w1", (32, 64)), ("w3", (32, 64)), ("w2", (64, 32)):
        tensors[f"shared_experts.{name}.weight"] = np.full(shape, 3, jnp.float8_e4m3fn)
        tensors[f"shared_experts.{name}.scale"] = np.full((1, 1), 0.25, jnp.float8_e8m0fnu)
    save_file({f"layers.3.ffn.{k}": v for k, v in tensors.items()}, folder / "model.safetensors")

    config, params = load_moe(folder, 3)
    expected = load_moe(QUANTIZED / "mxfp4", 1)[1].experts
    jax.tree.map(np.testing.assert_array_equal, params.experts, expected)
    np.testing.assert_array_equal(params.shared.wo.dequantize(), np.full((32, 64), 0.75))
    y, _ = jax.eval_shape(lambda: te.moe(np.ones((4, 64), jnp.bfloat16), params, config))
    assert y.shape == (4, 64)


@pytest.mark.parametrize(
    ("of_weights", "changes", "message"),
    [
        ({"symmetric": False}, {}, "symmetric False"),
        ({"num_bits": 8}, {}, "num_bits 8"),
        ({"actorder": "group"}, {}, "actorder group"),
        ({}, {"format": "nvfp4-pack-quantized"}, "format nvfp4"),
        ({}, {"transform_config": {"config_groups": {}}}, "transform_config"),
        ({}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse format"),
        ({}, {"quant_method": "fp8", "expert_dtype": "nf4"}, "expert_dtype nf4"),
    ],
)
def test_other_formats_are_refused_from_the_config(tmp_path, of_weights, changes, message):
    quantization = json.loads((QUANTIZED / "int4/config.json").read_text())["quantization_config"]
    group = quantization["config_groups"]["group_0"]
    group.update(format=None, weights=group["weights"] | of_weights)
    folder = copy(QUANTIZED / "int4", tmp_path, quantization_config=quantization | changes)
    take_tensors(folder)
    with pytest.raises(NotImplementedError, match=message):
        load_moe(folder, 1)


@each_source
@pytest.mark.parametrize("dtype", [None, "stored", jnp.bfloat16, jnp.float32])
def test_unchanged_weights_keep_their_bytes(tmp_path, source, dtype):
    save_moe(tmp_path, source, {1: load_moe(source, 1, dtype=dtype)[1]})
    assert (tmp_path / "model.safetensors").read_bytes() == (
        source / "model.safetensors"
    ).read_bytes()


@each_source
def test_new_weights_are_rounded_only_on_request(tmp_path, source):
    _, params = load_moe(source, 1, dtype=jnp.float32)
    rng = np.random.default_rng(0)
    wi, wo = (
        rng.standard_normal(w.shape, np.float32) for w in (params.experts.wi, params.experts.wo)
    )
    params = dataclasses.replace(params, experts=dataclasses.replace(params.experts, wi=wi, wo=wo))
    with pytest.raises(ValueError, match=r"cannot hold these weights .* requantize=True"):
        save_moe(tmp_path / "new", source, {1: params})
    assert not list(tmp_path.iterdir())
    save_moe(tmp_path / "new", source, {1: params}, requantize=True)
    _, rounded = load_moe(tmp_path / "new", 1, dtype=jnp.float32)
    assert_close(rounded, params, tolerance=SOURCES[source])


def test_weights_from_quantize_go_into_an_fp8_source_as_they_are(tmp_path):
    source = copy(QUANTIZED / "fp8_block", tmp_path)
    _, params = load_moe(source, 1, dtype=jnp.float32)
    # The source's scales are bfloat16, which holds powers of two.
    exact = jax.tree.map(lambda w: jnp.sign(w) * 448 / 1024, params.experts)
    experts = te.ExpertParams(te.quantize(exact.wi, gated=True), te.quantize(exact.wo))
    save_moe(tmp_path / "new", source, {1: dataclasses.replace(params, experts=experts)})
    saved = load_moe(tmp_path / "new", 1, dtype=jnp.float32)[1].experts
    jax.tree.map(np.testing.assert_array_equal, saved, exact)
