"""Keeps pickles independent of where our classes and functions are defined."""

import sys
from collections.abc import Iterable
from types import ModuleType

# The private modules that pickles of format 1 name, and their packages. What they held is public.
_FORMAT_1_MODULES = {
    "base": ["plan", "quantized", "router"],
    "ops": [
        "expert_parallel",
        "expert_passes",
        "experts",
        "fp8",
        "grouped_gemm",
        "moe",
        "moe_params",
        "permute",
        "route",
    ],
}


def publish(module: ModuleType, names: Iterable[str]) -> None:
    """Makes new pickles of these members of a public module name that module."""
    for name in names:
        if callable(member := getattr(module, name)):
            member.__module__ = module.__name__


def redirect_old_modules(to: ModuleType) -> None:
    for package, modules in _FORMAT_1_MODULES.items():
        for name in package, *(f"{package}.{module}" for module in modules):
            sys.modules[f"te_jax._src.{name}"] = to
