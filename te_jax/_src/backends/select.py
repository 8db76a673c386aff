"""Which backend runs a grouped GEMM, and why. Lowering, `explain` and enforcement all ask here."""

import dataclasses

import jax
import numpy as np

from te_jax._src.backends.choice import OLDEST_V2_GPU, Choice, Target
from te_jax._src.base.options import Options
from te_jax._src.base.versions import dotted

_HOPPER = (9, 0)
_TMA_MULTIPLE = 8  # TMA needs rows that are multiples of 16 bytes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """`groups` products of [rows of a group, k] by [k, n], or their weight gradient."""

    m: int
    k: int
    n: int
    groups: int
    dtype: np.dtype  # Of both operands.
    out_dtype: np.dtype
    full_precision: bool = False  # Whether float32 operands must not be rounded to TF32.
    has_bias: bool = False
    quantization: str | None = None

    def __str__(self) -> str:
        return (
            f"operands {self.dtype}, result {self.out_dtype}, "
            f"precision {'highest' if self.full_precision else 'default'}, "
            f"{'with' if self.has_bias else 'no'} bias, quantization {self.quantization}"
        )


def select_grouped_gemm(problem: Problem, target: Target, options: Options) -> Choice:
    """Returns the backend, with a refusal if the options forbid it. A pure function."""
    why_not_v2 = _failed_guard(problem, target)
    if options.grouped_gemm_backend == "auto":
        choice = _fastest(problem, target, why_not_v2)
    else:
        choice = _forced(options.grouped_gemm_backend, problem, target, why_not_v2)
    if options.enforce_v2_grouped_gemm and (why_not_v2 or choice.backend != "v2"):
        refusal = f"enforce_v2_grouped_gemm is on, but {why_not_v2 or choice.reason}"
        return dataclasses.replace(choice, refusal=refusal)
    return choice


def _failed_guard(problem: Problem, target: Target) -> str | None:
    if why := _why_unavailable("cuda", target):
        return f"V2 is not available: {why}"
    if target.compute_capability < OLDEST_V2_GPU:
        return (
            f"the compute capability is too low: found {dotted(target.compute_capability)}, "
            f"and V2 needs {dotted(OLDEST_V2_GPU)}"
        )
    if problem.dtype == np.float64:
        return f"the problem is unsupported: V2 has no float64 kernel ({problem})"
    if problem.dtype == np.float32 and problem.full_precision:
        return f"the problem is unsupported: V2 multiplies float32 in TF32 ({problem})"
    return None


def _why_unavailable(platform: str, target: Target) -> str | None:
    if target.platform != platform:
        return f"the platform is {target.platform}, not {platform}"
    return target.why_no_kernels


def _fastest(problem: Problem, target: Target, why_not_v2: str | None) -> Choice:
    if target.why_no_kernels:
        return Choice("reference", target.why_no_kernels, is_fallback=True)
    if target.platform == "cpu":
        return Choice("cpu", "the platform is cpu")
    if why_not_v2:
        return Choice("v1", why_not_v2, is_fallback=True)
    return _v2(problem, target)


def _forced(backend: str, problem: Problem, target: Target, why_not_v2: str | None) -> Choice:
    reason = f"grouped_gemm_backend is {backend}"
    obstacle = {
        "v2": why_not_v2,
        "v2_portable": why_not_v2,
        "v1": _why_unavailable("cuda", target),
        "cpu": _why_unavailable("cpu", target),
        "reference": None,
    }[backend]
    if obstacle:
        name = backend.removesuffix("_portable")
        return Choice(name, reason, refusal=f"{reason}, but {obstacle}")
    if backend == "v2_portable":
        return Choice("v2", f"portable kernel: {reason}", kernel="portable")
    return _v2(problem, target) if backend == "v2" else Choice(backend, reason)


def _v2(problem: Problem, target: Target) -> Choice:
    if why := _why_not_wgmma(problem, target):
        return Choice("v2", f"portable kernel: {why}", kernel="portable")
    return Choice("v2", f"wgmma kernel: {problem.dtype} on compute capability 9.0", kernel="wgmma")


def _why_not_wgmma(problem: Problem, target: Target) -> str | None:
    """Mirrors `sm90::Supports`, which has the last word since it sees the buffers."""
    if target.compute_capability != _HOPPER:
        return f"wgmma needs compute capability 9.0, not {dotted(target.compute_capability)}"
    if problem.dtype == np.float32:
        return "wgmma needs 16-bit operands, not float32"
    if 0 in (problem.m, problem.k, problem.n, problem.groups):
        return "the problem is empty"
    for name, size in (("K", problem.k), ("N", problem.n)):
        if not jax.export.is_symbolic_dim(size) and size % _TMA_MULTIPLE:
            return f"wgmma needs {name} to be a multiple of {_TMA_MULTIPLE}, not {size}"
    return None
