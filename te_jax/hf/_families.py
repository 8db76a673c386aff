"""What each model family computes, and what it calls its tensors."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import te_jax as te
from te_jax._src.experts.activations import BUILT_IN
from te_jax.hf._settings import Settings


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type` of transformers.

    Attributes:
      configure: Builds the layer's configuration from config.json.
      defaults: transformers' values for what config.json may leave out.
      blocks: The names that the MoE block has had within a layer.
      input_first: Fused expert weights are [E,in,out], not PyTorch's [E,out,in].
      interleaved: Gate and up columns alternate, and are not two halves.
    """

    configure: Callable[[Settings], te.MoEConfig]
    defaults: Mapping[str, Any]
    blocks: tuple[str, ...] = ("mlp",)
    input_first: bool = False
    interleaved: bool = False


def _swiglu_layer(
    settings: Settings, width: str, router: Mapping[str, Any], **options: Any
) -> te.MoEConfig:
    settings.word("hidden_act", ("silu", "swish"))
    return te.MoEConfig(
        num_experts=settings.count("num_experts"),
        hidden_size=settings.count("hidden_size"),
        expert_size=settings.count(width),
        router=te.RouterConfig(top_k=settings.count("num_experts_per_tok"), **router),
        **options,
    )


def _mixtral(settings: Settings) -> te.MoEConfig:
    return _swiglu_layer(settings, "intermediate_size", {"normalize": True})


def _olmoe(settings: Settings) -> te.MoEConfig:
    router = {"normalize": settings.flag("norm_topk_prob")}
    return _swiglu_layer(settings, "intermediate_size", router)


def _qwen3(settings: Settings) -> te.MoEConfig:
    router = {"normalize": settings.flag("norm_topk_prob")}
    return _swiglu_layer(settings, "moe_intermediate_size", router)


def _qwen2(settings: Settings) -> te.MoEConfig:
    shared_size = settings.count("shared_expert_intermediate_size")
    return dataclasses.replace(
        _qwen3(settings), shared_expert_size=shared_size, use_shared_gate=shared_size > 0
    )


def _deepseek(settings: Settings) -> te.MoEConfig:
    router = {
        "score": settings.word("scoring_func", ("sigmoid",)),
        "normalize": settings.flag("norm_topk_prob"),
        "scale": settings.number("routed_scaling_factor"),
        "num_groups": settings.count("n_group", null=1),
        "top_groups": settings.count("topk_group", null=1),
    }
    shared_experts = settings.count("n_shared_experts", null=0)
    return _swiglu_layer(
        settings,
        "moe_intermediate_size",
        router,
        use_selection_bias=True,
        shared_expert_size=shared_experts * settings.count("moe_intermediate_size"),
    )


def _gpt_oss(settings: Settings) -> te.MoEConfig:
    swiglu = te.SwiGLU(
        alpha=settings.number("swiglu_alpha"),
        limit=settings.number("swiglu_limit", positive=True),
        up_bias=1.0,
    )
    return dataclasses.replace(
        _mixtral(settings),
        activation="clamped_swiglu" if swiglu == BUILT_IN["clamped_swiglu"] else swiglu,
        use_expert_bias=True,
        use_router_bias=True,
    )


def _llama4(settings: Settings) -> te.MoEConfig:
    return _swiglu_layer(
        settings,
        "intermediate_size",
        {"score": "sigmoid", "normalize": False},
        weight_input=True,
        shared_expert_size=settings.count("intermediate_size"),
    )


def _defaults(experts: int, top_k: int, hidden: int, **others: Any) -> dict[str, Any]:
    sizes = {"num_experts": experts, "num_experts_per_tok": top_k, "hidden_size": hidden}
    return {"hidden_act": "silu", **sizes, **others}


_DEEPSEEK_ROUTING = {"scoring_func": "sigmoid", "norm_topk_prob": True, "n_shared_experts": 1}
_LLAMA4 = Family(
    _llama4,
    _defaults(16, 1, 5120, intermediate_size=8192),
    blocks=("feed_forward",),
    input_first=True,
)
_FAMILIES = {
    "deepseek_v3": Family(
        _deepseek,
        _defaults(256, 8, 7168, moe_intermediate_size=2048, **_DEEPSEEK_ROUTING)
        | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
    ),
    "glm4_moe": Family(
        _deepseek,
        _defaults(128, 8, 4096, moe_intermediate_size=1408, **_DEEPSEEK_ROUTING)
        | {"routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1},
    ),
    "gpt_oss": Family(
        _gpt_oss,
        _defaults(128, 4, 2880, intermediate_size=2880, swiglu_limit=7.0, swiglu_alpha=1.702),
        input_first=True,
        interleaved=True,
    ),
    "granitemoe": Family(
        _mixtral, _defaults(8, 2, 4096, intermediate_size=11008), blocks=("block_sparse_moe",)
    ),
    "llama4": _LLAMA4,
    "llama4_text": _LLAMA4,
    "mixtral": Family(
        _mixtral, _defaults(8, 2, 4096, intermediate_size=14336), blocks=("block_sparse_moe", "mlp")
    ),
    "olmoe": Family(_olmoe, _defaults(64, 8, 2048, intermediate_size=2048, norm_topk_prob=False)),
    "qwen2_moe": Family(
        _qwen2,
        _defaults(60, 4, 2048, moe_intermediate_size=1408, norm_topk_prob=False)
        | {"shared_expert_intermediate_size": 5632},
    ),
    "qwen3_moe": Family(
        _qwen3, _defaults(128, 8, 2048, moe_intermediate_size=768, norm_topk_prob=False)
    ),
}


def read_config(config_json: Mapping[str, Any]) -> tuple[Family, te.MoEConfig]:
    """Finds a checkpoint's family and the configuration of its MoE layers."""
    settings = Settings(config_json, {})
    family = _FAMILIES[settings.word("model_type", tuple(_FAMILIES))]
    # A multimodal model keeps its language model's settings one level down.
    text_config = settings.section("text_config") or config_json
    return family, family.configure(Settings(text_config, family.defaults))
