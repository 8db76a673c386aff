"""Regenerates families/: a tiny random MoE layer of each family, saved and run by transformers.

Run it with a Python that has torch and transformers. It takes the names of the folders to make, and
makes them all if given none. expected.npz holds the layer's number, an input `x`, the float32
output `y`, `dx`, which is the gradient of half the sum of y's squares, and any further input.
"""

import copy
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

FOLDER = Path(__file__).parent / "families"
TOKENS = 16
# Each family takes those keys that it has. No value is a default, so an unread key shows.
TINY = {
    ("hidden_size", "d_model"): 8,
    ("moe_intermediate_size", "ffn_hidden_size"): 4,
    ("intermediate_size",): 6,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 6,
    ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk"): 3,
    ("n_group", "num_expert_group"): 3,
    ("topk_group",): 2,
    ("n_shared_experts", "num_shared_experts"): 3,
    ("moe_num_shared_experts",): 3,
    ("shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"): 12,
    ("moe_shared_expert_intermediate_size",): 12,
    ("shared_experts_intermediate_size",): 2,
    ("routed_scaling_factor", "moe_routed_scaling_factor", "route_scale"): 1.7,
    ("router_scaling_factor", "moe_router_scaling_factor"): 1.7,
    ("swiglu_limit", "mlp_gate_softcap"): 1.5,
    ("swiglu_alpha", "mlp_up_softcap"): 1.3,
    ("num_hidden_layers", "n_layers"): 4,
    ("num_attention_heads", "num_key_value_heads", "n_heads"): 2,
    ("vocab_size",): TOKENS,
    ("pad_token_id", "bos_token_id", "eos_token_id"): 0,
}
FLIPPED = ("norm_topk_prob", "moe_renormalize")
LIMITS = [0.0, 0.0, 0.0, 1.5]
# Folder: the language model's further settings. The folder's name up to any "-" is the model_type.
MODELS = {
    name: {}
    for name in """
    afmoe aria axk2 bailing_hybrid beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32
    deepseek_v4 deepseek_v4-hash diffusion_gemma dots1 dots3_note ernie4_5_moe exaone_moe
    flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa gpt_oss granitemoe
    granitemoe_swa granitemoeshared hy_v3 hy_v4 hy_v4_vl inkling2 inkling2-fused inkling2_loop jamba
    kimi_k25 kimi_linear laguna lara_mini llama4 mellum mimo_v2_flash minicpm5_moe minimax
    minimax_m2 minimax_m3_vl minimax_m3_vl-fused mistral4 mistral_large4 mixtral nemo_speechlm
    nemotron_h nemotron_h-fused nemotron_h_omni olmoe openai_privacy_filter param2moe qwen2_moe
    qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_moe sarvam_mla sarvam_moe
    solar_open step3p7 unlimited_ocr
    """.split()  # noqa: SIM905
} | {
    "bailing_hybrid-capped": {"expert_swiglu_limit_list": LIMITS},
    "cohere2_moe-sigmoid": {
        "expert_selection_fn": "sigmoid",
        "shared_expert_combination_strategy": "sum",
    },
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 6, "moe_num_experts": 6, "moe_top_k": 3},
        "attn_config": {"rope_theta": 10000.0},
    },
    "deepseek_ocr2": {"mlp_layer_types": ["sparse"] * 4},
    "deepseek_v2-groups": {"topk_method": "group_limited_greedy"},
    "gemma4": {"enable_moe_block": True},
    "granitemoehybrid": {"mamba_n_heads": 2},
    "hunyuan_v1_moe": {"head_dim": 4},
    "lfm2_moe": {"layer_types": ["conv"] * 4},
    "qwen4_exp": {"layer_types": ["linear_attention"] * 4},
    "step3p7-capped": {"swiglu_limits": LIMITS, "swiglu_limits_shared": [0.0, 0.0, 0.0, 0.7]},
}
SECTIONS = ("thinker_config", "text_config", "ffn_config")
RELEVANT = re.compile(
    "_act|cap|expert|group|hidden_size|intermediate|model|moe|rout|scor|swiglu|top"
)
BLOCKS = ("block_sparse_moe", "feed_forward", "ffn", "mixer", "mlp")


def tiny_config(defaults, settings):
    """A configuration of the same class as `defaults`, whose language model is tiny."""
    for key in "thinker_config", "text_config":
        if key in defaults.sub_configs:
            outer = copy.deepcopy(defaults)
            setattr(outer, key, tiny_config(getattr(defaults, key), settings))
            outer.enable_audio_output = False  # Qwen3-Omni's talker is a second language model.
            return outer
    known = defaults.to_dict()
    tiny = {key: value for keys, value in TINY.items() for key in keys if key in known}
    flipped = {key: not known[key] for key in FLIPPED if known.get(key)}
    if not flipped and defaults.model_type != "deepseek_v2":
        flipped = {key: True for key in FLIPPED if key in known}
    return type(defaults)(**(tiny | flipped | settings))


def model_class(model_type):
    """The class under whose name such models are released."""
    for task in "MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "TOKEN_CLASSIFICATION":
        if name := getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").get(model_type):
            return getattr(transformers, name)
    return getattr(transformers, modeling_auto.MODEL_MAPPING_NAMES[model_type])


def moe_modules(layer):
    """The layer's MoE block and any shared expert beside it, or Gemma's router and experts."""
    if hasattr(layer, "experts"):
        return [layer.router, layer.experts]
    blocks = [getattr(layer, name, None) for name in BLOCKS]
    blocks = [block for block in blocks if hasattr(block, "experts")]
    return blocks and [*blocks, *filter(None, [getattr(layer, "shared_mlp", None)])]


def run(layer, x):
    """The layer's output, and the further arguments that `te.moe` needs for the same."""
    block, *beside = moe_modules(layer)
    if hasattr(layer, "experts"):
        residual = torch.randn(x.shape)
        _, weights, ids = layer.router(residual)
        return layer.experts(x, ids, weights), {"router_input": layer.router.norm(residual)}
    if getattr(block, "is_hash", False):
        return block(x[None], torch.arange(TOKENS)), {"expert_ids": block.gate.tid2eid}
    y = block(x[None].clone())
    y = y[0] if isinstance(y, tuple) else y
    return y.reshape(x.shape) + sum(shared(x) for shared in beside), {}


def make(name, folder):
    torch.manual_seed(0)
    model_type, _, variant = name.partition("-")
    config = tiny_config(transformers.AutoConfig.for_model(model_type), MODELS[name])
    with torch.device("meta"):  # Only the MoE layer gets values.
        model = model_class(model_type)._from_config(config, experts_implementation="eager").eval()
    layers = [
        (int(path.rpartition(".")[2]), module)
        for path, module in model.named_modules()
        if path[-1:].isdigit() and moe_modules(module)
        if not any(part in path for part in ("talker", "vis", "mtp", "encoder"))
    ]
    number, layer = layers[0 if variant == "hash" else -1]
    for module in moe_modules(layer):
        for tensor in module.to_empty(device="cpu").state_dict().values():
            if tensor.is_floating_point():
                tensor.normal_(std=0.5)
            else:
                tensor.copy_(torch.rand(TOKENS, 6).argsort()[:, : tensor.shape[1]])
        module.bfloat16()
    tensors = {key: value for key, value in model.state_dict().items() if not value.is_meta}
    shutil.rmtree(folder, ignore_errors=True)
    type(config).validate = lambda _: None  # The other towers do not fit the tiny one.
    model.save_pretrained(folder, state_dict=tensors, save_original_format=variant != "fused")
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "config.json").write_text(without_other_towers(folder / "config.json"))

    for module in moe_modules(layer):
        module.float()
    x = torch.randn(TOKENS, 8, requires_grad=True)
    y, arguments = run(layer, x)
    (y.square().sum() / 2).backward()
    arrays = {"x": x, "y": y.reshape(x.shape), "dx": x.grad, **arguments}
    arrays = {key: value.detach().numpy() for key, value in arrays.items()}
    np.savez(folder / "expected.npz", layer=number, **arrays)


def without_other_towers(path):
    """config.json on one line, without the long sections about images and sound."""

    def pruned(section):
        towers = ("vision", "audio", "sound", "talker", "code2wav", "timestamp", "perception")
        return {
            key: value
            for key, value in section.items()
            if not (isinstance(value, dict) and any(tower in key for tower in towers))
        }

    return json.dumps(json.loads(path.read_text(), object_hook=pruned)) + "\n"


def write_defaults():
    """Each family's configuration with no setting given, less what is long or surely unrelated."""

    def shortened(section):
        return {
            key: shortened(value) if isinstance(value, dict) else value
            for key, value in section.items()
            if key in SECTIONS or (RELEVANT.search(key) and not isinstance(value, dict))
        }

    types = sorted({name.partition("-")[0] for name in MODELS})
    types.remove("nemo_speechlm")  # It takes any language model, and always names it.
    configs = (shortened(transformers.AutoConfig.for_model(name).to_dict()) for name in types)
    (FOLDER / "defaults.jsonl").write_text("".join(json.dumps(c) + "\n" for c in configs))


if __name__ == "__main__":
    write_defaults()
    for name in sys.argv[1:] or MODELS:
        make(name, FOLDER / name)
