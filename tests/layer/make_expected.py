"""Regenerates expected.npz: what transformers' own blocks compute, with their gradients.

Run it with a Python that has torch and transformers. Tensors are stored under "family/name" in
te_jax's layout, and a gradient's name is its tensor's with "d." before it.
"""

from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

COMMON = {
    "vocab_size": 8,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
QWEN = {"num_experts": 4, "moe_intermediate_size": 8}
DEEPSEEK = {"moe_intermediate_size": 8, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 12, "norm_topk_prob": False},
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "olmoe": {"num_experts": 4, "norm_topk_prob": False},
    "deepseek_v3": DEEPSEEK | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2},
    "glm4_moe": DEEPSEEK | {"n_routed_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
    "llama4_text": {"num_local_experts": 4},
}


def to_te_layout(family, tensors):
    """Renames and transposes a block's tensors, or their gradients."""
    tensors = {name.replace("shared_experts", "shared_expert"): t for name, t in tensors.items()}
    router = "gate" if "gate.weight" in tensors else "router"
    wi, wo = tensors["experts.gate_up_proj"], tensors["experts.down_proj"]
    result = {
        "router": tensors[f"{router}.weight"].T,
        "router_bias": tensors.get("router.bias"),
        "selection_bias": tensors.get("gate.e_score_correction_bias"),
    }
    if family == "gpt_oss":

        def in_halves(interleaved):
            return torch.cat([interleaved[..., ::2], interleaved[..., 1::2]], dim=-1)

        wi = in_halves(wi)
        result["experts.bi"] = in_halves(tensors["experts.gate_up_proj_bias"])
        result["experts.bo"] = tensors["experts.down_proj_bias"]
    elif family != "llama4_text":
        wi, wo = wi.mT, wo.mT
    result |= {"experts.wi": wi, "experts.wo": wo}
    if "shared_expert.down_proj.weight" in tensors:
        gate, up, down = (tensors[f"shared_expert.{n}_proj.weight"] for n in ("gate", "up", "down"))
        result |= {"shared.wi": torch.cat([gate, up]).T, "shared.wo": down.T}
    if "shared_expert_gate.weight" in tensors:
        result["shared_gate"] = tensors["shared_expert_gate.weight"][0]
    return {name: tensor for name, tensor in result.items() if tensor is not None}


def compute(family, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(COMMON | settings))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    layer = model.model.layers[0]
    names = ("mlp", "block_sparse_moe", "feed_forward")
    block = next(getattr(layer, name) for name in names if hasattr(layer, name))
    # GPT-OSS's weights are large enough to reach its activation's limit.
    for tensor in block.state_dict().values():
        tensor.normal_(std=1.0 if family == "gpt_oss" and tensor.ndim == 3 else 0.3)

    x, dy = torch.randn(2, 12, 16, requires_grad=True), torch.randn(2, 12, 16)
    y = block(x)
    y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
    y.backward(dy)
    params = to_te_layout(family, block.state_dict())
    grads = to_te_layout(family, {name: p.grad for name, p in block.named_parameters()})
    result = {"x": x, "y": y, "d.x": x.grad, "d.y": dy, **params}
    result |= {f"d.{name}": grad for name, grad in grads.items()}
    if family == "mixtral":
        logits, mask = (x @ params["router"]).flatten(0, 1), torch.rand(2, 12) < 0.7
        result |= {"mask": mask, "balance_loss": load_balancing_loss_func((logits,), 4, 2, mask)}
    return {f"{family}/{name}": tensor.detach().numpy() for name, tensor in result.items()}


if __name__ == "__main__":
    arrays = {}
    for family, settings in FAMILIES.items():
        arrays |= compute(family, settings)
    np.savez_compressed(Path(__file__).parent / "expected.npz", **arrays)
