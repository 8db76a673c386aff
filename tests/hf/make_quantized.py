"""Regenerates quantized/: one tiny layer in each format that compressed-tensors writes.

Run it with a Python that has torch, transformers and compressed-tensors. expected.npz holds what
that library expands the second expert's three matrices to, inputs first.
"""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from compressed_tensors import compressors, quantization
from compressed_tensors.quantization import utils
from safetensors.torch import save_file

FOLDER = Path(__file__).parent / "quantized"
FP8 = {"type": "float", "num_bits": 8}
# Folder: (the format, its weights' settings, H, F)
FORMATS = {
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4, "group_size": 32}, 64, 32),
    "mxfp4": (
        "mxfp4-pack-quantized",
        quantization.preset_name_to_scheme("MXFP4A16", []).weights,
        64,
        32,
    ),
    "fp8_tensor": ("float-quantized", FP8 | {"strategy": "tensor"}, 16, 8),
    "fp8_channel": ("float-quantized", FP8 | {"strategy": "channel"}, 16, 8),
    "fp8_block": (
        "float-quantized",
        FP8 | {"strategy": "block", "block_structure": [128, 128]},
        136,
        8,
    ),
}


def extremes(weight, args):
    """The least and the greatest weight that each scale covers."""
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, args.group_size),
        "block": args.block_structure,
    }[args.strategy]
    blocks = [strip.split(columns, dim=1) for strip in weight.split(rows)]
    grids = (
        torch.tensor([[f(b) for b in strip] for strip in blocks]) for f in (torch.min, torch.max)
    )
    return [
        grid.to(weight.dtype).reshape(1 if args.strategy == "tensor" else grid.shape)
        for grid in grids
    ]


def make(folder, format, args, hidden, width):
    torch.manual_seed(0)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args, format=format)
    compressor = compressors.BaseCompressor.get_value_from_registry(format)
    tensors, expected = {"gate.weight": torch.randn(2, hidden).bfloat16()}, {}
    for expert in range(2):
        for name in "gate_proj", "up_proj", "down_proj":
            shape = (hidden, width) if name == "down_proj" else (width, hidden)
            weight = (torch.randn(shape) * torch.rand(shape[0], 1)).bfloat16()
            scale, _ = utils.calculate_qparams(*extremes(weight, scheme.weights), scheme.weights)
            stored = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
            tensors |= {f"experts.{expert}.{name}.{key}": value for key, value in stored.items()}
            expected[name] = compressor.decompress(stored, scheme)["weight"].float().T.numpy()

    config = transformers.Qwen3MoeConfig(
        hidden_size=hidden, moe_intermediate_size=width, num_experts=2, num_experts_per_tok=2
    )
    groups = {"group_0": scheme}
    described = quantization.QuantizationConfig(config_groups=groups, format=format)
    config.quantization_config = described.model_dump(mode="json")
    config.save_pretrained(folder)
    named = {f"model.layers.1.mlp.{key}": value.contiguous() for key, value in tensors.items()}
    save_file(named, folder / "model.safetensors")
    np.savez_compressed(folder / "expected.npz", **expected)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, settings in FORMATS.items():
        make(FOLDER / name, *settings)
