"""What a call is compiled for, and what was chosen for it."""

import dataclasses
from collections.abc import Callable

import jax

from te_jax._src.core import native, options
from te_jax._src.core.call import Call, warn_once

_H100 = "9.0"
OLDEST_V2_GPU = (8, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """The platform and its capabilities: with the options, all that selection may look at."""

    platform: str  # "cpu", "cuda", "tpu", ...
    compute_capability: tuple[int, ...] = ()  # (9, 0); empty unless the platform is "cuda"
    why_no_kernels: str | None = None

    @classmethod
    def of(cls, platform: str, options: options.Options) -> "Target":
        capability: tuple[int, ...] = ()
        why_no_kernels = native.why_no_kernels(platform)
        if platform == "cuda":
            version, gpu = options.compute_capability, local_gpu()
            # A program for a named GPU, where JAX has none, will meet another machine's driver.
            if gpu or version == "auto":
                why_no_kernels = why_no_kernels or native.why_driver_is_too_old()
            if version == "auto":
                version = gpu.compute_capability if gpu else _H100
            capability = tuple(map(int, version.split(".")))
        return cls(platform=platform, compute_capability=capability, why_no_kernels=why_no_kernels)


@dataclasses.dataclass(frozen=True)
class Choice:
    """A backend and the reason for it: one row of `explain`."""

    backend: str  # "v2", "v1", "cpu" or "reference"
    reason: str
    _: dataclasses.KW_ONLY
    kernel: str | None = None  # Which of the backend's kernels, where it has several.
    stream: str = "compute"  # "collective" if the primitive's own lowering puts it there.
    waits_for_host: bool = False  # Whatever its backend, as a loop on a device value does.
    is_fallback: bool = False  # Slower than users expect, so lowering warns.
    refusal: str | None = None  # Why lowering raises.

    @property
    def graph_safe(self) -> bool:
        """Whether a CUDA graph can capture the call."""
        return self.backend == "v2" and not self.waits_for_host


def local_gpu() -> jax.Device | None:
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def select_native(target: Target, *_: object, call: Call, **__: object) -> Choice:
    """The choice for an operation with one CUDA kernel, one CPU kernel and a reference."""
    if call.options.grouped_gemm_backend == "reference":
        return Choice("reference", "grouped_gemm_backend is reference")
    if target.why_no_kernels:
        return Choice("reference", target.why_no_kernels, is_fallback=True)
    if target.platform == "cpu":
        return Choice("cpu", "the platform is cpu")
    if target.compute_capability < OLDEST_V2_GPU:
        return Choice("reference", "the kernels need compute capability 8.0", is_fallback=True)
    return Choice("v2", "the platform is cuda")


# Each is told of every choice that is lowered.
listeners: list[Callable[[Choice, Call], None]] = []


def announce(choice: Choice, call: Call) -> None:
    """Raises a choice's refusal, or warns of a fallback once for each call site."""
    if choice.refusal:
        raise RuntimeError(f"te_jax refuses {call}: {choice.refusal}.")
    for listener in listeners:
        listener(choice, call)
    if choice.is_fallback:
        cost = "waits for the host and is not graph-safe" if choice.backend == "v1" else "is slow"
        warn_once(call, f"falls back to the {choice.backend} backend, which {cost}", choice.reason)
