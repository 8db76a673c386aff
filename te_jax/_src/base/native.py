"""Loads the shared object and registers its FFI handlers with XLA."""

import importlib
from typing import Any

import jax

library: Any = None
_load_error = None
try:
    library = importlib.import_module("te_jax._native")
except ImportError as error:
    _load_error = error

_handlers = library.handlers() if library else []
for _name, _platform, _capsule in _handlers:
    jax.ffi.register_ffi_target(_name, _capsule, platform=_platform)

TARGETS: tuple[str, ...] = tuple(sorted({name for name, _, _ in _handlers}))


def why_no_kernels(platform: str) -> str | None:
    """Why the library has nothing for a lowering platform, or None if it has."""
    if platform not in ("cpu", "cuda"):
        return f"te_jax has no kernels for the platform {platform}"
    if library is None:
        return f"te_jax's native library failed to load ({_load_error})"
    if platform == "cuda" and not library.built_with_cuda:
        return "te_jax was built without CUDA"
    return None
