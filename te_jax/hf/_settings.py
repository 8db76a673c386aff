"""Typed access to config.json, whichever transformers version or editor wrote it."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

# The names that families, and versions of transformers, have for one setting. The first found wins.
_ALIASES = {
    names[0]: names
    for names in [
        ("expert_swiglu_limit_list", "swiglu_limits"),
        ("hidden_act", "hidden_activation", "mlp_hidden_act"),
        ("hidden_size", "d_model"),
        ("moe_intermediate_size", "ffn_hidden_size"),
        ("n_group", "num_expert_group"),
        ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
        ("norm_topk_prob", "moe_renormalize"),
        ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
        (
            "num_experts_per_tok",
            "experts_per_token",
            "num_experts_per_token",
            "moe_k",
            "moe_topk",
            "moe_top_k",
            "top_k_experts",
        ),
        (
            "routed_scaling_factor",
            "route_scale",
            "router_scaling_factor",
            "moe_routed_scaling_factor",
            "moe_router_scaling_factor",
        ),
        ("scoring_func", "expert_selection_fn"),
        ("share_expert_swiglu_limit_list", "swiglu_limits_shared"),
        (
            "shared_expert_intermediate_size",
            "shared_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "shared_experts_intermediate_size",
            "share_expert_dim",
            "share_expert_dims",
        ),
    ]
}


class Settings:
    """config.json's values. One that is left out takes the default of transformers' class.

    With a `layer`, a list stands for its entry for that layer.
    """

    def __init__(
        self, values: Mapping[str, Any], defaults: Mapping[str, Any], layer: int | None = None
    ) -> None:
        self.layer = layer
        self._values = values
        self._defaults = defaults

    def __contains__(self, name: str) -> bool:
        """Whether the family has this setting. transformers ignores any other."""
        return name in self._defaults

    def count(self, name: str, *, null: int | None = None) -> int:
        """A whole number. `null` is what JSON's null stands for, where it has a meaning."""
        key, value = self._find(name)
        if value is None and null is not None:
            return null
        number = _as_number(value)
        if not number.is_integer() or number < 0:
            _refuse(key, value, "a whole number")
        return int(number)

    def number(self, name: str, *, positive: bool = False, null: float | None = None) -> float:
        key, value = self._find(name)
        if value is None and null is not None:
            return null
        number = _as_number(value)
        if not math.isfinite(number):
            _refuse(key, value, "a finite number")
        if positive and number <= 0:
            _refuse(key, value, "a positive number")
        return number

    def flag(self, name: str) -> bool:
        key, value = self._find(name)
        word = _as_word(value)
        if word not in ("true", "1", "false", "0", "none"):
            _refuse(key, value, "true or false")
        return word in ("true", "1")

    def word(self, name: str, choices: tuple[str, ...] = ()) -> str:
        key, value = self._find(name)
        word = _as_word(value)
        if choices and word not in choices:
            _refuse(key, value, f"one of: {', '.join(choices)}")
        return word

    def section(self, name: str) -> Mapping[str, Any]:
        """A nested object, which is empty if left out."""
        value = self._values.get(name) or {}
        if not isinstance(value, Mapping):
            _refuse(name, value, "an object")
        return value

    def _find(self, name: str) -> tuple[str, Any]:
        for key in _ALIASES.get(name, (name,)):
            if key in self._values:
                value = self._values[key]
                if self.layer is None or not isinstance(value, list):
                    return key, value
                if self.layer not in range(len(value)):
                    raise ValueError(f"{key} in config.json has no entry for layer {self.layer}")
                return f"{key}[{self.layer}]", value[self.layer]
        if name not in self._defaults:
            raise ValueError(f"config.json has no {name}")
        return name, self._defaults[name]


def _as_word(value: Any) -> str:
    return str(value).strip().lower()


def _as_number(value: Any) -> float:
    """Reads 8, 8.0 and "8" alike, and gives NaN for anything else."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _refuse(key: str, value: Any, needed: str) -> NoReturn:
    raise ValueError(f"{key} in config.json is {value!r}, and te_jax needs {needed}")
