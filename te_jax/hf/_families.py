"""The table of model families: what each computes, and transformers' defaults for it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import te_jax as te
from te_jax._src.router.scores import SCORES
from te_jax.hf import _configure
from te_jax.hf._block import Modules
from te_jax.hf._settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type` of transformers.

    Attributes:
      defaults: The settings that it has, each with the value that it takes if left out.
      scores: What `scoring_func` may be. The first is the default.
      options: What is fixed of the `MoEConfig`, and the router's `normalize`.
      adjust: Adds what the usual settings do not say.
      modules: Where its tensors lie within a layer.
      input_first: Whether fused experts are [E,in,out], and not PyTorch's [E,out,in]. None if
        checkpoints differ, and so the shapes must tell.
      interleaved: Whether gate and up columns alternate, and are not two halves.
    """

    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    scores: tuple[str, ...] = ("softmax",)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    adjust: Callable[[Settings, te.MoEConfig], te.MoEConfig] = lambda _, config: config
    modules: Modules = Modules()  # noqa: RUF009
    input_first: bool | None = False
    interleaved: bool = False

    def __call__(self, experts: Any, top_k: Any, hidden: int, **settings: Any) -> "Family":
        """A family that computes as this one does, with its own defaults."""
        sizes = {"num_experts": experts, "num_experts_per_tok": top_k, "hidden_size": hidden}
        named = {_SHORT_NAMES.get(name, name): value for name, value in settings.items()}
        return dataclasses.replace(self, defaults={**self.defaults, **sizes, **named})

    def but(self, **changes: Any) -> "Family":
        return dataclasses.replace(self, **changes)


_SHORT_NAMES = {
    "width": "moe_intermediate_size",
    "mlp": "intermediate_size",  # For the families whose experts have that width.
    "norm": "norm_topk_prob",
    "scale": "routed_scaling_factor",
    "shared": "n_shared_experts",
    "shared_width": "shared_expert_intermediate_size",
}

_SILU = {"hidden_act": "silu"}
_ONE_GROUP = _SILU | {"n_group": 1, "topk_group": 1}
_EIGHT_GROUPS = {"n_group": 8, "topk_group": 4}
_STEERED = {"use_selection_bias": True}
_BIASES = {"use_expert_bias": True, "use_router_bias": True}
_GPT_OSS_SWIGLU = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
_NO_LIMITS = {"expert_swiglu_limit_list": None, "share_expert_swiglu_limit_list": None}

# The ways of computing that several families share.
_softmax = Family(defaults=_SILU)
_sigmoid = _softmax.but(scores=("sigmoid",))
_steered = _sigmoid.but(options=_STEERED)
_deepseek = _steered.but(defaults=_ONE_GROUP | {"norm_topk_prob": True, "n_shared_experts": 1})
_deepseek_v2 = Family(
    defaults=_ONE_GROUP | {"topk_method": "greedy", "routed_scaling_factor": 1.0},
    options={"normalize": False},
    adjust=_configure.deepseek_v2,
)
_gemma = Family(
    defaults={"hidden_act": "gelu_pytorch_tanh"},
    options={"activation": "geglu", "use_expert_scale": True, "needs_router_input": True},
    modules=Modules(blocks=(), beside=("experts", "router")),
)
_gpt_oss = Family(
    defaults=_GPT_OSS_SWIGLU, options=_BIASES, adjust=_configure.clamped, input_first=True
)
_granite = _softmax.but(modules=Modules(beside=("shared_mlp",)))
_hy_v4 = _deepseek.but(adjust=_configure.routed_clamped)
_inkling2 = Family(
    defaults={"routed_scaling_factor": 8.0, "mlp_gate_softcap": 4.0, "mlp_up_softcap": 25.0},
    scores=("sigmoid", *SCORES),
    options=_STEERED,
    adjust=_configure.softcapped,
)
_mistral = Family(
    defaults=_ONE_GROUP | {"n_shared_experts": 1, "routed_scaling_factor": 1.0},
    modules=Modules(beside=("experts", "gate", "shared_experts")),
)
_qwen = _softmax.but(adjust=_configure.gated_shared_expert)

# Each is (experts, top_k, hidden size, its other settings).
_FAMILIES = {
    "afmoe": _steered(64, 6, 2048, width=1408, shared=2, scale=1.0),
    "aria_text": _softmax(8, 2, 4096, mlp=4096, shared=2).but(input_first=True),
    "axk2": _deepseek(128, 8, 2048, width=512, scale=2.5),
    "bailing_hybrid": _deepseek(
        512, 8, 2560, width=768, scale=2.5, **_EIGHT_GROUPS, **_NO_LIMITS
    ).but(adjust=_configure.capped),
    "beam": _steered(256, 8, 5120, width=2560, norm=True, scale=2.5, **_EIGHT_GROUPS),
    "cohere2_moe": _softmax(
        8, 2, 8192, mlp=22528, shared=0, norm=True, shared_expert_combination_strategy="average"
    ).but(scores=("softmax", "sigmoid"), adjust=_configure.cohere),
    "dbrx": Family(adjust=_configure.dbrx)(
        4, 1, 2048, width=3584, moe_normalize_expert_weights=1.0
    ),
    "deepseek_ocr2_text": _deepseek_v2(64, None, 4096, width=1407, shared=2),
    "deepseek_v2": _deepseek_v2(64, None, 4096, width=1407, shared=2),
    "deepseek_v3": _deepseek(256, 8, 7168, width=2048, scale=2.5, **_EIGHT_GROUPS),
    "deepseek_v32": _deepseek(256, 8, 7168, width=2048, scale=2.5, **_EIGHT_GROUPS),
    "deepseek_v4": Family(
        defaults=_SILU | {"swiglu_limit": 10.0, "mlp_layer_types": None, "num_hash_layers": None},
        scores=("sqrtsoftplus", *SCORES),
        adjust=_configure.deepseek_v4,
    )(256, 6, 4096, width=2048, scale=1.5),
    "diffusion_gemma_text": _gemma(None, None, 2304, width=None),
    "dots1": _deepseek(None, None, 4608, width=1408, shared=None, scale=1.0, norm=False),
    "dots3_note_text": _deepseek(256, 8, 5120, width=1536, shared_width=1536, scale=1.0),
    "ernie4_5_moe": _softmax(64, 6, 2560, width=1536, shared=2).but(options=_STEERED),
    "exaone_moe": _deepseek(64, 8, 4096, width=1024, scale=2.5),
    "flex_olmo": _softmax(7, 5, 4096, mlp=11008, norm=False),
    "flint": _sigmoid(256, 6, 2048, width=512, shared_width=1024, norm=True),
    "gemma4_text": _gemma(None, None, 2304, width=None),
    "glm4_moe": _deepseek(128, 8, 4096, width=1408, scale=1.0),
    "glm4_moe_lite": _deepseek(64, 4, 2048, width=1536, scale=1.8),
    "glm4v_moe_text": _deepseek(128, 8, 4096, width=1408, scale=1.0),
    "glm5_next_text": _deepseek(288, 8, 4096, width=2048, scale=2.5, swiglu_limit=10.0).but(
        adjust=_configure.clamped
    ),
    "glm_moe_dsa": _deepseek(256, 8, 6144, width=2048, scale=2.5),
    "gpt_oss": _gpt_oss(128, 4, 2880, mlp=2880).but(interleaved=True),
    "granitemoe": _softmax(8, 2, 4096, mlp=11008),
    "granitemoe_swa": _granite(8, 2, 4096, mlp=11008, shared_width=0),
    "granitemoehybrid": _granite(8, 2, 4096, mlp=11008, shared_width=1024),
    "granitemoeshared": _granite(8, 2, 4096, mlp=11008, shared_width=0),
    "hunyuan_v1_moe": _softmax(1, 1, 4096, mlp=11008).but(adjust=_configure.one_shared_expert),
    "hy_v3": _steered(192, 8, 4096, width=1536, shared=1, scale=2.826),
    "hy_v4": _hy_v4(256, 8, 2816, width=768, scale=2.827, swiglu_limit=10.0),
    "hy_v4_vl_text": _hy_v4(256, 8, 6144, width=2048, scale=2.827, swiglu_limit=10.0),
    "inkling2_loop_text": _inkling2(128, 8, 2304, width=1152),
    "inkling2_text": _inkling2(384, 8, 4608, width=2304),
    "jamba": _softmax(16, 2, 4096, mlp=14336).but(options={"normalize": False}),
    "kimi_linear": _deepseek(256, 8, 2304, width=1024, scale=2.446),
    "laguna": _steered(
        256,
        8,
        2048,
        width=512,
        shared_width=512,
        scale=1.0,
        moe_router_logit_softcapping=0.0,
        moe_apply_router_weight_on_input=False,
    ).but(adjust=_configure.laguna),
    "lara_mini": _softmax(128, 4, 1024, width=512, shared_width=512, norm=True),
    "lfm2_moe": _sigmoid(32, 4, 2048, width=1792, norm=True, scale=1.0, use_expert_bias=True).but(
        adjust=_configure.lfm2
    ),
    "llama4_text": _sigmoid(16, 1, 5120, mlp=8192).but(
        options={"normalize": False, "weight_input": True},
        adjust=_configure.one_shared_expert,
        input_first=True,
    ),
    "mellum": _softmax(64, 8, 2304, width=896, norm=True),
    "mimo_v2_flash": _steered(256, 8, 4096, width=2048, norm=True, scale=1.0, **_ONE_GROUP),
    "minicpm5_moe": _deepseek(160, 16, 2048, width=512, scale=3.66),
    "minimax": _softmax(8, 2, 4096, mlp=14336),
    "minimax_m2": _steered(256, 8, 3072, mlp=1536),
    "minimax_m3_vl_text": _steered.but(defaults=_GPT_OSS_SWIGLU, adjust=_configure.clamped)(
        128, 4, 6144, mlp=3072, shared_width=3072, scale=2.0
    ),
    "mistral4": _mistral(128, 4, 4096, width=2048, norm=True),
    "mistral_large4_text": _mistral(128, 4, 6144, width=6144),
    "mixtral": _softmax(8, 2, 4096, mlp=14336),
    "nemotron_h": _steered.but(
        defaults=_ONE_GROUP | {"hidden_act": "relu2"},
        options=_STEERED | {"activation": "squared_relu"},
    )(8, 2, 4096, width=7688, shared_width=7688, norm=True, scale=1.0),
    "olmoe": _softmax(64, 8, 2048, mlp=2048, norm=False),
    "openai_privacy_filter": _gpt_oss(128, 4, 640, mlp=640),
    "param2moe": _deepseek(64, 6, 2048, width=2048, shared=2, scale=2.5),
    "qwen2_moe": _qwen(60, 4, 2048, width=1408, shared_width=5632, norm=False),
    "qwen3_5_moe_text": _qwen(256, 8, 2048, width=512, shared_width=512),
    "qwen3_moe": _softmax(128, 8, 2048, width=768, norm=False),
    "qwen3_next": _qwen(512, 10, 2048, width=512, shared_width=512, norm=True),
    "qwen3_omni_moe_text": _softmax(128, 8, 2048, width=768, norm=True),
    "qwen3_vl_moe_text": _softmax(60, 4, 2048, width=1408).but(input_first=None),
    "qwen4_exp_text": _qwen(512, 10, 2048, width=512, shared_width=512, norm=True),
    "qwen4_moe_text": _qwen(512, 10, 2048, width=512, shared_width=512, norm=True),
    "sarvam_mla": _deepseek(128, 8, 4096, width=2048, scale=2.5),
    "sarvam_moe": _deepseek(128, 6, 4096, width=1024, scale=2.5),
    "solar_open": _deepseek(128, 8, 4096, width=1280, scale=1.0),
    "step3p5": _steered.but(
        defaults=_NO_LIMITS, adjust=_configure.capped, modules=Modules(beside=("share_expert",))
    )(288, 8, 4096, width=1280, shared_width=1280, scale=1.0),
    "unlimited_ocr_text": _deepseek_v2(64, 6, 1280, width=896, shared=2),
}
# The families of the language models in others. One that is "NAME_text" needs no entry.
_INSIDE = {
    "kimi_k2": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "nemotron_h_omni": "nemotron_h",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe",
    "step3p7": "step3p5",
}
_REFUSED = {
    "axk1": "its block ends with a norm",
    "doge": "its experts are rows of embeddings, found by product keys",
    "ergo": "it normalises each expert's output",
    "ernie4_5_vl_moe": "text and images have separate routers and experts",
    "inkling": "its router weighs the shared experts together with the routed ones",
    "inkling_mm_model": "its router weighs the shared experts together with the routed ones",
    "jetmoe": "it adds a bias to the block's output",
    "kolibri1": "its selection bias is added to the logits, and not to the scores",
    "kolibri1_1": "its selection bias is added to the logits, and not to the scores",
    "longcat_flash": "some of its experts are the identity",
    "muse_spark": "its experts work between latent projections and norms",
    "nllb-moe": "it drops the tokens past each expert's capacity",
    "phimoe": "its router is sparsemixer",
    "switch_transformers": "it drops the tokens past each expert's capacity",
    "zaya": "its router is a network with a state, and may skip the experts",
}


def language_model(config_json: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings of the language model, which a multimodal one keeps further down."""
    for name in "thinker_config", "text_config":
        config_json = Settings(config_json, {}).section(name) or config_json
    return {**Settings(config_json, {}).section("ffn_config"), **config_json}


def find_family(config_json: Mapping[str, Any]) -> Family:
    """By the language model's own `model_type`, since some multimodal models take any."""
    values = language_model(config_json)
    given = config_json if not values.get("model_type") else values
    model_type = Settings(given, {}).word("model_type")
    name = _INSIDE.get(model_type, model_type)
    reason = _REFUSED.get(name.removesuffix("_text"))
    if values.get("moe_latent_size"):
        reason = "its experts work between latent projections"
    if reason:
        raise ValueError(f"te_jax cannot express the MoE block of {model_type}: {reason}")
    if family := _FAMILIES.get(name) or _FAMILIES.get(f"{name}_text"):
        return family
    raise ValueError(
        f"model_type in config.json is {model_type!r}, and te_jax needs one of: "
        + ", ".join(sorted({*_FAMILIES, *_INSIDE}))
    )


def configure(family: Family, config_json: Mapping[str, Any], layer: int) -> te.MoEConfig:
    defaults = {"scoring_func": family.scores[0], **family.defaults}
    settings = Settings(language_model(config_json), defaults, layer)
    scores = tuple(dict.fromkeys(family.scores))
    return family.adjust(settings, _configure.common(settings, scores, family.options))
