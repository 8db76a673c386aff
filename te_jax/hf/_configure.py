"""Turns a family's settings into a `MoEConfig`: what most share, and then what a few add."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import te_jax as te
from te_jax._src.experts.activations import BUILT_IN, Activation
from te_jax.hf._activations import CappedSwiGLU, SoftcappedSwiGLU
from te_jax.hf._settings import Settings

_SHARED_SIZE = "shared_expert_intermediate_size"
# transformers' names for each of our activations.
_HIDDEN_ACTS = {
    "swiglu": ("silu", "swish"),
    "geglu": ("gelu_pytorch_tanh", "gelu_new"),
    "squared_relu": ("relu2",),
}


def common(settings: Settings, scores: tuple[str, ...], options: Mapping[str, Any]) -> te.MoEConfig:
    """The layer with a family's fixed `options`, and those of the usual settings that it has."""
    if "hidden_act" in settings:
        settings.word("hidden_act", _HIDDEN_ACTS[options.get("activation", "swiglu")])
    options = dict(options)
    router = {"normalize": options.pop("normalize", True)}
    router["score"] = settings.word("scoring_func", scores)
    if "norm_topk_prob" in settings:
        router["normalize"] = settings.flag("norm_topk_prob")
    if "routed_scaling_factor" in settings:
        router["scale"] = settings.number("routed_scaling_factor", null=1.0)
    if "n_group" in settings:
        router["num_groups"] = settings.count("n_group", null=1)
        router["top_groups"] = settings.count("topk_group", null=1)

    is_own = "moe_intermediate_size" in settings
    width = settings.count("moe_intermediate_size" if is_own else "intermediate_size")
    has_count, has_size = (name in settings for name in ("n_shared_experts", _SHARED_SIZE))
    shared = settings.count("n_shared_experts", null=0) if has_count else int(has_size)
    shared *= settings.count(_SHARED_SIZE, null=width) if has_size else width
    return te.MoEConfig(
        num_experts=settings.count("num_experts"),
        hidden_size=settings.count("hidden_size"),
        expert_size=width,
        router=te.RouterConfig(top_k=settings.count("num_experts_per_tok"), **router),
        shared_expert_size=shared,
        **options,
    )


def _with_router(config: te.MoEConfig, **changes: Any) -> te.MoEConfig:
    return dataclasses.replace(config, router=dataclasses.replace(config.router, **changes))


def gated_shared_expert(_: Settings, config: te.MoEConfig) -> te.MoEConfig:
    return dataclasses.replace(config, use_shared_gate=config.shared_expert_size > 0)


def one_shared_expert(_: Settings, config: te.MoEConfig) -> te.MoEConfig:
    return dataclasses.replace(config, shared_expert_size=config.expert_size)


def clamped(settings: Settings, config: te.MoEConfig) -> te.MoEConfig:
    """With a `swiglu_alpha`, it is GPT-OSS's kind, which adds one to the up half."""
    swiglu = te.SwiGLU(limit=settings.number("swiglu_limit", positive=True))
    if "swiglu_alpha" in settings:
        swiglu = dataclasses.replace(swiglu, alpha=settings.number("swiglu_alpha"), up_bias=1.0)
    is_named = swiglu == BUILT_IN["clamped_swiglu"]
    return dataclasses.replace(config, activation="clamped_swiglu" if is_named else swiglu)


def routed_clamped(settings: Settings, config: te.MoEConfig) -> te.MoEConfig:
    shared = "swiglu" if config.shared_expert_size else None
    return dataclasses.replace(clamped(settings, config), shared_activation=shared)


def capped(settings: Settings, config: te.MoEConfig) -> te.MoEConfig:
    """Each layer has a limit for its routed experts and one for its shared expert. 0 is none."""
    limits = (
        settings.number(f"{kind}_swiglu_limit_list", null=0) for kind in ("expert", "share_expert")
    )
    kinds: list[Activation] = [CappedSwiGLU(limit) if limit else "swiglu" for limit in limits]
    routed, shared = kinds
    own = shared if config.shared_expert_size and shared != routed else None
    return dataclasses.replace(config, activation=routed, shared_activation=own)


def softcapped(settings: Settings, config: te.MoEConfig) -> te.MoEConfig:
    caps = (settings.number(f"mlp_{half}_softcap", positive=True) for half in ("gate", "up"))
    return dataclasses.replace(config, activation=SoftcappedSwiGLU(*caps))


def cohere(settings: Settings, config: te.MoEConfig) -> te.MoEConfig:
    if config.router.score == "softmax":
        config = _with_router(config, normalize=True)
    how = settings.word("shared_expert_combination_strategy", ("average", "sum"))
    if how == "sum" or not config.shared_expert_size:
        return config
    return dataclasses.replace(_with_router(config, scale=0.5), shared_expert_scale=0.5)


def dbrx(settings: Settings, config: te.MoEConfig) -> te.MoEConfig:
    Settings(settings.section("ffn_act_fn"), {"name": "silu"}).word("name", _HIDDEN_ACTS["swiglu"])
    norm = settings.word("moe_normalize_expert_weights", ("1", "1.0", "none"))
    return _with_router(config, normalize=norm != "none")


def deepseek_v2(settings: Settings, config: te.MoEConfig) -> te.MoEConfig:
    if settings.word("topk_method", ("greedy", "group_limited_greedy")) == "greedy":
        return _with_router(config, num_groups=1, top_groups=1)
    return _with_router(config, top_per_group=1)


def deepseek_v4(settings: Settings, config: te.MoEConfig) -> te.MoEConfig:
    kind = settings.word("mlp_layer_types", ("hash_moe", "moe", "none"))
    is_early = settings.layer in range(settings.count("num_hash_layers", null=3))
    is_hash = is_early if kind == "none" else kind == "hash_moe"
    config = one_shared_expert(settings, clamped(settings, config))
    return dataclasses.replace(config, needs_expert_ids=is_hash, use_selection_bias=not is_hash)


def laguna(settings: Settings, config: te.MoEConfig) -> te.MoEConfig:
    if settings.number("moe_router_logit_softcapping", null=0) > 0:
        raise ValueError(
            "config.json sets moe_router_logit_softcapping, and te_jax's router has no such cap"
        )
    settings.word("moe_apply_router_weight_on_input", ("false",))
    return config


def lfm2(settings: Settings, config: te.MoEConfig) -> te.MoEConfig:
    return dataclasses.replace(config, use_selection_bias=settings.flag("use_expert_bias"))
