"""A LoRA as the Flax layers' variables."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from te_jax._src.core.checks import check_integer
from te_jax._src.experts.lora import LoRA, as_alpha
from te_jax._src.layer.config import MoEConfig
from te_jax._src.layer.lora import init_lora


def check_settings(rank: Any, alpha: Any) -> None:
    check_integer("lora_rank", rank, 0)
    as_alpha(alpha)


def variable_names(config: MoEConfig, rank: int) -> tuple[str, ...]:
    wi_b = ("wi_b_gate", "wi_b_up") if config.separate_gate else ("wi_b",)
    return ("wi_a", *wi_b, "wo_a", "wo_b") if rank else ()


def initial_values(
    new_key: Callable[[], jax.Array], config: MoEConfig, rank: int
) -> Callable[[str], jax.Array]:
    """Makes the variables by name, from one key. They are float32, as their steps are small."""

    @functools.cache
    def values() -> dict[str, jax.Array]:
        leaves = jax.tree.leaves(init_lora(new_key(), config, rank))
        return dict(zip(variable_names(config, rank), leaves, strict=True))

    return lambda name: values()[name]


def unflatten(values: Mapping[str, Any], alpha: float) -> LoRA:
    wi_b = values["wi_b"] if "wi_b" in values else (values["wi_b_gate"], values["wi_b_up"])
    return LoRA(values["wi_a"], wi_b, values["wo_a"], values["wo_b"], as_alpha(alpha))
