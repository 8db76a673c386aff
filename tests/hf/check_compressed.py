"""Checks te_jax against every preset of compressed-tensors, which writes the whole checkpoint.

It needs torch, transformers and compressed-tensors beside te_jax, so CI does not run it:

    tools/with_wheel pytest tests/hf/check_compressed.py
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization import quant_scheme, utils
from safetensors.torch import load_file, save_file

import te_jax as te
from te_jax.hf import load_moe, save_moe
from tests.hf.make_quantized import extremes

EXPERTS, HIDDEN, WIDTH = 2, 256, 384
MATRICES = "gate_proj", "up_proj", "down_proj"
PREFIX = "model.layers.0.mlp."
READ = [
    "FP8",
    "FP8_BLOCK",
    "FP8_DYNAMIC",
    "MXFP4",
    "MXFP4A16",
    "MXFP4XFP8",
    "W4A4",
    "W4A8",
    "W4A16",
]


def block(preset):
    """A Qwen3 block with a linear layer for each matrix, ready to be quantised."""
    torch.manual_seed(0)

    def expert():
        shapes = (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
        linears = (torch.nn.Linear(*shape, bias=False) for shape in shapes)
        return torch.nn.ModuleDict(zip(MATRICES, linears, strict=True))

    experts = torch.nn.ModuleList(expert() for _ in range(EXPERTS))
    gate = torch.nn.Linear(HIDDEN, EXPERTS, bias=False)
    model = torch.nn.ModuleDict({"gate": gate, "experts": experts}).bfloat16().requires_grad_(False)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["gate"])
    quantization.apply_quantization_config(model, config)
    return model


def calibrate(model):
    for linear in filter(utils.is_module_quantized, model.modules()):
        linear.weight *= torch.rand(len(linear.weight), 1)  # So that no two scales are alike.
        settings = linear.quantization_scheme.weights
        scale, _ = utils.calculate_qparams(*extremes(linear.weight, settings), settings)
        linear.weight_scale.copy_(scale)
        if hasattr(linear, "input_scale"):
            linear.input_scale.fill_(1)


def write(model, folder):
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS}
    transformers.Qwen3MoeConfig(**sizes, num_experts_per_tok=2).save_pretrained(folder)
    compressor.update_config(folder)
    tensors = {PREFIX + key: value.contiguous() for key, value in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    return compressor


def expanded_by_them(compressor, model):
    compressor.decompress_model(model)
    stack = lambda name: torch.stack([expert[name].weight.T for expert in model.experts])  # noqa: E731
    return [stack(name).float().numpy() for name in MATRICES]


def expanded_by_us(folder, dtype):
    experts = load_moe(folder, 0, dtype=dtype, separate_gate=True)[1].experts
    return [
        np.float32(w.dequantize(jnp.bfloat16) if isinstance(w, te.QuantizedWeights) else w)
        for w in (*experts.wi, experts.wo)
    ]


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("preset", READ)
def test_we_read_what_they_write(tmp_path, preset, dtype):
    calibrate(model := block(preset))
    expected = expanded_by_them(write(model, tmp_path), model)
    jax.tree.map(np.testing.assert_array_equal, expanded_by_us(tmp_path, dtype), expected)


@pytest.mark.parametrize("preset", READ)
def test_they_read_what_we_write(tmp_path, preset):
    source, saved = tmp_path / "source", tmp_path / "saved"
    calibrate(model := block(preset))
    compressor = write(model, source)
    config, params = load_moe(source, 0, separate_gate=True)
    new = te.init_moe(jax.random.key(0), config).experts
    save_moe(saved, source, {0: dataclasses.replace(params, experts=new)}, requantize=True)

    tensors = load_file(saved / "model.safetensors")
    model.load_state_dict({key.removeprefix(PREFIX): value for key, value in tensors.items()})
    theirs = expanded_by_them(compressor, model)
    jax.tree.map(np.testing.assert_array_equal, expanded_by_us(saved, None), theirs)
    for read, given in zip(theirs, (*new.wi, new.wo), strict=True):
        # Rounding normal numbers to 4 bits errs by about an eighth.
        assert np.linalg.norm(read - given) / np.linalg.norm(given) < 0.15


@pytest.mark.parametrize("preset", sorted({*quant_scheme.PRESET_SCHEMES} - {*READ, "UNQUANTIZED"}))
def test_the_other_presets_are_refused_from_the_config(tmp_path, preset):
    model = block(preset)
    transformers.Qwen3MoeConfig().save_pretrained(tmp_path)
    ModelCompressor.from_pretrained_model(model).update_config(tmp_path)
    with pytest.raises(NotImplementedError, match="quantized with compressed-tensors"):
        load_moe(tmp_path, 0)
