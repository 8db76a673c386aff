"""Regenerates checkpoints/: tiny random models saved by transformers, and what it computes.

Run it with a Python that has torch and transformers. Each folder of MODELS keeps only the
feed-forward tensors, and expected.npz holds an input `x` and layer 1's float32 output `y`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FOLDER = Path(__file__).parent / "checkpoints"
BLOCKS = ("mlp", "block_sparse_moe", "feed_forward")
# With 2F = H, as in Granite, a missed transpose passes every shape check.
COMMON = {
    "vocab_size": 8,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
QWEN = {
    "num_experts": 4,
    "moe_intermediate_size": 8,
    "intermediate_size": 4,
    "mlp_only_layers": [0],
}
DEEPSEEK = {"moe_intermediate_size": 8, "intermediate_size": 4, "first_k_dense_replace": 1}
GPT_OSS = {"num_local_experts": 4, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
# Folder: (model type, stored dtype, settings). Those named *_fused keep the in-memory layout.
MODELS = {
    "mixtral": ("mixtral", torch.bfloat16, {"num_local_experts": 4}),
    "mixtral_fused": ("mixtral", torch.float16, {"num_local_experts": 4}),
    "granite": ("granitemoe", torch.bfloat16, {"num_local_experts": 4}),
    "granite_fused": ("granitemoe", torch.bfloat16, {"num_local_experts": 4}),
    "qwen2": ("qwen2_moe", torch.float16, QWEN | {"shared_expert_intermediate_size": 12}),
    "qwen3": ("qwen3_moe", torch.float32, QWEN | {"norm_topk_prob": True}),
    "qwen3_fused": ("qwen3_moe", torch.bfloat16, QWEN),
    "olmoe": ("olmoe", torch.bfloat16, {"num_experts": 4}),
    "deepseek_v3": (
        "deepseek_v3",
        torch.bfloat16,
        DEEPSEEK
        | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
        | {"num_experts_per_tok": 3},
    ),
    "glm4": ("glm4_moe", torch.bfloat16, DEEPSEEK | {"n_routed_experts": 4}),
    "gpt_oss": ("gpt_oss", torch.bfloat16, GPT_OSS | {"hidden_size": 16, "intermediate_size": 16}),
    "gpt_oss_mxfp4": ("gpt_oss", torch.bfloat16, GPT_OSS | {"hidden_size": 64}),
    "llama4": (
        "llama4_text",
        torch.bfloat16,
        {"num_local_experts": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 4},
    ),
}


def pack_mxfp4(experts, tensors):
    """Swaps both expert weights for random MXFP4 ones, in the model and among the tensors."""
    for name in "gate_up_proj", "down_proj":
        weight = getattr(experts, name)
        count, inputs, outputs = weight.shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 127, blocks.shape[:-1], dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
        key = f"model.layers.1.mlp.experts.{name}"
        del tensors[key]
        tensors.update({f"{key}_blocks": blocks, f"{key}_scales": scales})


@torch.no_grad()
def make(name, model_type, dtype, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(COMMON | settings))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    layer = model.model.layers[1]
    block = next(getattr(layer, block) for block in BLOCKS if hasattr(layer, block))
    # GPT-OSS's weights are large enough to reach its activation's limit.
    for tensor in block.state_dict().values():
        tensor.normal_(std=1.0 if model_type == "gpt_oss" and tensor.ndim == 3 else 0.3)

    folder = FOLDER / name
    model.to(dtype).save_pretrained(folder, save_original_format=not name.endswith("_fused"))
    (folder / "generation_config.json").unlink()
    tensors = {
        key: tensor.clone()
        for key, tensor in load_file(folder / "model.safetensors").items()
        if any(f".{block}." in key for block in BLOCKS)
        and (".layers.1." in key or key.split(".")[4].endswith("_proj"))
    }
    if name.endswith("_mxfp4"):
        pack_mxfp4(block.experts, tensors)
        saved = json.loads((folder / "config.json").read_text())
        saved["quantization_config"] = {"quant_method": "mxfp4"}
        (folder / "config.json").write_text(json.dumps(saved, indent=2) + "\n")
    save_file(tensors, folder / "model.safetensors")

    x = torch.randn(1, 24, config.hidden_size)
    y = block.float()(x.clone())
    y = y[0] if isinstance(y, tuple) else y
    np.savez(folder / "expected.npz", x=x[0].numpy(), y=y.reshape(x[0].shape).numpy())


@torch.no_grad()
def make_whole_granite():
    """A complete model for the generate example, with transformers' greedy continuation."""
    torch.manual_seed(0)
    settings = COMMON | {"vocab_size": 32, "num_attention_heads": 4, "num_local_experts": 4}
    multipliers = {"embedding_multiplier": 3, "residual_multiplier": 0.7, "logits_scaling": 2}
    config = transformers.GraniteMoeConfig(
        **settings, **multipliers, attention_multiplier=0.4, tie_word_embeddings=True
    )
    model = transformers.GraniteMoeForCausalLM(config)
    for tensor in model.parameters():
        tensor.normal_(std=0.5)
    folder = FOLDER / "granite_whole"
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    # The released model's config.json is older, and has rope_theta at the top.
    saved = json.loads((folder / "config.json").read_text())
    saved["rope_theta"] = saved.pop("rope_parameters")["rope_theta"]
    (folder / "config.json").write_text(json.dumps(saved, indent=2) + "\n")

    prompt = torch.randint(1, 32, (1, 7))
    answer = model.generate(
        prompt, do_sample=False, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    logits = torch.cat(answer.logits)
    np.savez(folder / "expected.npz", prompt=prompt[0].numpy(), logits=logits.numpy())


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, model in MODELS.items():
        make(name, *model)
    make_whole_granite()
