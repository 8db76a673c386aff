"""Typed access to config.json, whichever transformers version or editor wrote it."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

# transformers has saved the number of experts under each of these names.
_ALIASES = {
    "num_experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("num_experts_per_tok", "experts_per_token"),
}


class Settings:
    """config.json's values. One that is left out takes the default of transformers' class."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._values = values
        self._defaults = defaults

    def count(self, name: str, *, null: int | None = None) -> int:
        """A whole number. `null` is what JSON's null stands for, where it has a meaning."""
        key, value = self._find(name)
        if value is None and null is not None:
            return null
        number = _as_number(value)
        if not number.is_integer() or number < 0:
            _refuse(key, value, "a whole number")
        return int(number)

    def number(self, name: str, *, positive: bool = False) -> float:
        key, value = self._find(name)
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

    def word(self, name: str, choices: tuple[str, ...]) -> str:
        key, value = self._find(name)
        word = _as_word(value)
        if word not in choices:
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
                return key, self._values[key]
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
