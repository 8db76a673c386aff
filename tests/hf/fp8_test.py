"""load_moe on quantized checkpoints, which the tests write."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

import te_jax as te
from te_jax.hf import load_moe
from tests.hf.folders import CHECKPOINTS, copy, take_tensors

pytestmark = pytest.mark.usefixtures("on_cpu")

BY_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def fp8_checkpoint(tmp_path, width, scale_dtype, fused=False, quantization=BY_BLOCKS):
    """Two experts and a shared one, with H = 136, and their tensors by short name."""
    sizes = {"hidden_size": 136, "moe_intermediate_size": width, "n_routed_experts": 2}
    folder = copy("glm4", tmp_path, **sizes, quantization_config=quantization)
    rng = np.random.default_rng(0)
    tensors = {
        "gate.weight": rng.normal(0, 0.1, (2, 136)).astype(jnp.bfloat16),
        "gate.e_score_correction_bias": np.zeros(2, np.float32),
    }
    shapes = {"gate_proj": (width, 136), "up_proj": (width, 136), "down_proj": (136, width)}
    modules = ["shared_experts"] + ([] if fused else ["experts.0", "experts.1"])
    weights = {f"{module}.{n}.weight": shape for module in modules for n, shape in shapes.items()}
    if fused:
        weights["experts.gate_up_proj"] = (2, 2 * width, 136)
        weights["experts.down_proj"] = (2, 136, width)
    for name, shape in weights.items():
        blocks = (*shape[:-2], *(-(-size // 128) for size in shape[-2:]))
        tensors[name] = rng.normal(0, 50, shape).astype(jnp.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = rng.uniform(5e-4, 4e-3, blocks).astype(scale_dtype)
    save_layer(folder, tensors)
    return folder, tensors


def save_layer(folder, tensors):
    named = {f"model.layers.1.mlp.{name}": value for name, value in tensors.items()}
    save_file(named, folder / "model.safetensors")


def dequantized(tensors, name):
    """The weights [...,in,out] that an FP8 tensor stands for."""
    values = tensors[name].astype(np.float32)
    scales = tensors[f"{name}_scale_inv"].astype(np.float32).repeat(128, -1).repeat(128, -2)
    return (values * scales[..., : values.shape[-2], : values.shape[-1]]).mT


@pytest.mark.parametrize("scale_dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e8m0fnu])
def test_fp8_loads_bit_for_bit(tmp_path, scale_dtype):
    folder, tensors = fp8_checkpoint(tmp_path, 144, scale_dtype)
    config, params = load_moe(folder, layer=1)
    assert config.quantization == "fp8"
    for weights, names in (params.experts.wi, ["gate", "up"]), (params.experts.wo, ["down"]):
        for expert, (values, scales) in enumerate(
            zip(*jax.device_get(weights.to_blocks()), strict=True)
        ):
            keys = [f"experts.{expert}.{name}_proj.weight" for name in names]
            assert values.tobytes() == b"".join(tensors[key].tobytes() for key in keys)
            stored = np.concatenate([tensors[f"{key}_scale_inv"] for key in keys])
            np.testing.assert_array_equal(scales, stored.astype(np.float32))
    shared = dequantized(tensors, "shared_experts.up_proj.weight")
    np.testing.assert_array_equal(params.shared.wi.dequantize()[:, 144:], shared)


@pytest.mark.parametrize(("width", "fused"), [(144, False), (128, True), (144, True)])
def test_fp8_runs_as_its_dequantized_weights_do(tmp_path, width, fused):
    folder, tensors = fp8_checkpoint(tmp_path, width, jnp.float32, fused)
    plain_config, plain = load_moe(folder, layer=1, dtype=jnp.float32)
    assert plain_config.quantization is None
    if fused:
        up = dequantized(tensors, "experts.gate_up_proj")[1, :, width:]
    else:
        up = dequantized(tensors, "experts.1.up_proj.weight")
    np.testing.assert_array_equal(plain.experts.wi[1, :, width:], up)

    config, params = load_moe(folder, layer=1)
    x = np.random.default_rng(1).normal(size=(16, 136)).astype(np.float32)
    y, expected = jax.jit(lambda a, b: (te.moe(x, a, config)[0], te.moe(x, b, plain_config)[0]))(
        params, plain
    )
    # What is left is the rounding of the activations to FP8.
    assert np.linalg.norm(y - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("fused", "suffix", "trailing", "settings"),
    [
        (False, "_scale", (), {"activation_scheme": "static"}),
        (False, "_scale", (1,), {}),
        (False, "_scale_inv", (1, 1), {"weight_block_size": None}),
        (True, "_scale", (), {}),
        (True, "_scale_inv", (1, 1), {"weight_block_size": None}),
    ],
)
def test_one_scale_for_each_matrix_loads_exactly(tmp_path, fused, suffix, trailing, settings):
    quantization = {"quant_method": "fp8", **settings}
    folder, tensors = fp8_checkpoint(tmp_path, 144, jnp.float32, fused, quantization)
    stored, plain = dict(tensors), dict(tensors)
    for name in (name for name in tensors if f"{name}_scale_inv" in tensors):
        scale = np.array(stored.pop(f"{name}_scale_inv")[..., 0, 0])
        stored[name + suffix] = scale.reshape(scale.shape + trailing)
        del plain[f"{name}_scale_inv"]
        plain[name] = tensors[name].astype(np.float32) * scale[..., None, None]
    save_layer(folder, plain)
    _, expected = load_moe(folder, layer=1, dtype=jnp.float32)

    save_layer(folder, stored)
    _, params = load_moe(folder, layer=1, dtype=jnp.float32)
    jax.tree.map(np.testing.assert_array_equal, params, expected)
    config, params = load_moe(folder, layer=1)
    assert config.quantization == "fp8"
    np.testing.assert_array_equal(params.experts.wi.dequantize(), expected.experts.wi)


@pytest.mark.parametrize(("name", "block"), [("gpt_oss", "mlp"), ("llama4", "feed_forward")])
def test_one_scale_for_each_matrix_stored_inputs_first(tmp_path, name, block):
    folder = copy(name, tmp_path, quantization_config={"quant_method": "fp8"})
    tensors = take_tensors(folder)
    scales = np.array([1, 2, 3, 4], np.float32)
    for projection in "gate_up_proj", "down_proj":
        key = f"model.layers.1.{block}.experts.{projection}"
        tensors |= {key: tensors[key].astype(jnp.float8_e4m3fn), f"{key}_scale": scales}
    save_file(tensors, folder / "model.safetensors")
    _, params = load_moe(folder, layer=1)
    _, plain = load_moe(CHECKPOINTS / name, layer=1)
    for actual, weights in (
        (params.experts.wi, plain.experts.wi),
        (params.experts.wo, plain.experts.wo),
    ):
        rounded = np.asarray(weights).astype(jnp.float8_e4m3fn).astype(np.float32)
        np.testing.assert_array_equal(actual.dequantize(), rounded * scales[:, None, None])


@pytest.mark.parametrize(
    ("width", "fused", "one_scale"),
    [(144, False, False), (128, True, False), (16, True, False), (144, True, True)],
)
def test_a_separate_gate_loads_bit_for_bit(tmp_path, width, fused, one_scale):
    quantization = {"quant_method": "fp8"} if one_scale else BY_BLOCKS
    folder, tensors = fp8_checkpoint(tmp_path, width, jnp.float32, fused, quantization)
    if one_scale:
        name = "experts.gate_up_proj_scale_inv"
        save_layer(folder, tensors | {name: np.array([0.001, 0.002], np.float32)})
    joined_config, joined = load_moe(folder, layer=1)
    config, params = load_moe(folder, layer=1, separate_gate=True)
    assert config == dataclasses.replace(joined_config, separate_gate=True)
    for halves, whole in (
        (params.experts.wi, joined.experts.wi),
        (params.shared.wi, joined.shared.wi),
    ):
        values = np.concatenate([half.to_blocks()[0] for half in halves], axis=-2)
        assert values.tobytes() == np.asarray(whole.to_blocks()[0]).tobytes()
        weights = np.concatenate([half.dequantize() for half in halves], axis=-1)
        np.testing.assert_array_equal(weights, whole.dequantize())
    if not fused:
        x = np.random.default_rng(1).normal(size=(16, 136)).astype(np.float32)
        moe = jax.jit(te.moe, static_argnums=2)
        y, expected = moe(x, params, config)[0], moe(x, joined, joined_config)[0]
        np.testing.assert_allclose(y, expected, atol=1e-5)


def test_a_separate_gate_cuts_through_blocks_only_to_dequantize(tmp_path):
    folder, tensors = fp8_checkpoint(tmp_path, 144, jnp.float32, fused=True)
    with pytest.raises(NotImplementedError, match=r"straddle .* width of 144.* dtype="):
        load_moe(folder, layer=1, separate_gate=True)
    _, params = load_moe(folder, layer=1, separate_gate=True, dtype=jnp.float32)
    expected = np.split(dequantized(tensors, "experts.gate_up_proj"), 2, axis=-1)
    np.testing.assert_array_equal(params.experts.wi, expected)


def test_scales_for_activations_are_harmless(tmp_path):
    folder, tensors = fp8_checkpoint(tmp_path, 144, jnp.float32, fused=True)
    expected = load_moe(folder, layer=1)
    extras = ["shared_experts.up_proj.input_scale", "experts.down_proj_activation_scale"]
    save_layer(folder, tensors | dict.fromkeys(extras, np.ones(1, np.float32)))
    jax.tree.map(np.testing.assert_array_equal, load_moe(folder, layer=1), expected)
    save_layer(folder, tensors | {"experts.down_proj_scale": np.ones(2, np.float32)})
    with pytest.raises(ValueError, match=r"has .*experts\.down_proj_scale, .* no use"):
        load_moe(folder, layer=1)


def test_fine_tuning_as_in_the_manual_moves_all_but_the_selection_bias(tmp_path):
    folder, _ = fp8_checkpoint(tmp_path, 16, jnp.float32)
    config, params = load_moe(folder, layer=1, dtype=jnp.float32)
    config = dataclasses.replace(config, quantization="fp8")
    params = dataclasses.replace(params, selection_bias=jnp.ones(2))
    optimizer = optax.masked(optax.adamw(1e-5, weight_decay=0.1), te.trainable)
    x = np.random.default_rng(1).normal(size=(16, 136)).astype(np.float32)

    @jax.jit
    def step(params):
        grads = jax.grad(lambda params: jnp.mean(te.moe(x, params, config)[0] ** 2))(params)
        updates, _ = optimizer.update(grads, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    moved = jax.tree.map(lambda new, old: np.mean(new != old), step(params), params)
    assert moved.selection_bias == 0
    assert min(jax.tree.leaves(dataclasses.replace(moved, selection_bias=None))) > 0.99


def test_damaged_fp8_scales_are_named(tmp_path):
    folder, tensors = fp8_checkpoint(tmp_path, 144, jnp.float32)
    name = "experts.1.up_proj.weight_scale_inv"
    save_layer(folder, tensors | {name: np.ones((1, 1), np.float32)})
    with pytest.raises(ValueError, match=rf"{name} .* shape \[1, 1\], .* \[2, 2\]"):
        load_moe(folder, layer=1)
    del tensors[name]
    save_layer(folder, tensors)
    with pytest.raises(ValueError, match=f"lacks the tensor .*{name}"):
        load_moe(folder, layer=1)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "gptq"}, "quantized with gptq"),
        ({"quant_method": "fp8", "weight_block_size": [1, 128]}, r"weight_block_size \[1, 128\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "format e5m2"),
    ],
)
def test_other_quantization_is_refused(tmp_path, quantization, message):
    with pytest.raises(NotImplementedError, match=message):
        load_moe(copy("qwen3", tmp_path, quantization_config=quantization), layer=1)


def test_integer_weights_are_refused(tmp_path):
    folder = copy("granite", tmp_path)
    integers = {name: value.astype(np.int8) for name, value in take_tensors(folder).items()}
    save_file(integers, folder / "model.safetensors")
    with pytest.raises(NotImplementedError, match="is stored as I8"):
        load_moe(folder, layer=1)
