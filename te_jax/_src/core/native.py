"""Loads the shared object, registers its FFI handlers with XLA, and calls them."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from te_jax._src.core import driver

# Ends the name of every FFI target, since an exported program holds nothing of a handler but its
# name. Raise it when any target's operands, attributes or results come to mean something else.
REVISION = 3
# The names of handlers that earlier revisions had and this one lacks.
_REMOVED: tuple[str, ...] = ()
# Programs from yet newer builds get XLA's own refusal, "No FFI handler registered".
_NEWER_REVISIONS = 8

library: Any = None
_load_error = None
try:
    library = importlib.import_module("te_jax._native")
except ImportError as error:
    _load_error = error

_handlers = library.handlers() if library else []


def target(name: str, revision: int = REVISION) -> str:
    """XLA's name for the handler that C++ registers as `name`."""
    return f"{name}_r{revision}" if revision else name


def ffi_call(name: str, results: Any, **options: Any) -> Callable[..., Any]:
    """`jax.ffi.ffi_call` for the handler that C++ registers as `name`."""
    return jax.ffi.ffi_call(target(name), results, **options)


def or_empty(operand: jax.Array | None, dtype: Any) -> jax.Array:
    """An optional operand in `dtype`. Handlers take shape [0] for None, which costs no kernel."""
    # Not a NumPy constant: it would be hoisted out of a shard_map, where it crashes Shardy.
    return jnp.zeros(0, dtype) if operand is None else operand.astype(dtype)


def register(platform: str) -> None:
    """Registers the targets for "cpu" or "CUDA", and a refusal for those of other revisions."""
    ours = {name: stages for name, where, stages in _handlers if where == platform}
    refusal = library.refusal()
    for name in (*ours, *_REMOVED):
        for revision in range(REVISION + _NEWER_REVISIONS + 1):
            stages = ours.get(name, refusal) if revision == REVISION else refusal
            jax.ffi.register_ffi_target(target(name, revision), stages, platform=platform)


if library:
    register("cpu")
    register("CUDA")

TARGETS: tuple[str, ...] = tuple(sorted({target(name) for name, _, _ in _handlers}))


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts te_jax's custom calls.

    The process that runs the exported function must import te_jax. A version whose kernels differ
    refuses it.
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]


def why_no_kernels(platform: str) -> str | None:
    """Why the library has nothing for a lowering platform, or None if it has."""
    if platform not in ("cpu", "cuda"):
        return f"te_jax has no kernels for the platform {platform}"
    if library is None:
        return f"te_jax's native library failed to load ({_load_error})"
    if platform == "cuda" and not library.built_with_cuda:
        return "te_jax was built without CUDA"
    return None


def why_driver_is_too_old() -> str | None:
    """Why this machine's driver, if it has one, cannot run the CUDA runtime inside the library."""
    found = driver.cuda_version()
    if library is None or found is None or found[0] >= library.cuda_major_version:
        return None
    return (
        f"the NVIDIA driver is too old: it supports CUDA {found[0]}.{found[1]}, "
        f"and te_jax's kernels need a driver for CUDA {library.cuda_major_version}"
    )
