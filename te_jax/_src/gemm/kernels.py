"""The kernels that can run a grouped GEMM, and the one function that chooses among them.

Lowering, `explain` and enforcement all ask here. The native library runs the kernel that it is
told to, or raises.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.core.checks import MAX_ROWS
from te_jax._src.core.choice import OLDEST_V2_GPU, Choice, Target
from te_jax._src.core.options import Options
from te_jax._src.core.versions import dotted
from te_jax._src.formats.four_bit import WORDS
from te_jax._src.formats.recipes import FP8, Format

_HOPPER = (9, 0)
_ROW_BY_ROW = "a row at a time, as batch_invariant is on"
_TMA_MULTIPLE = 8  # TMA needs rows that are multiples of 16 bytes.
_SCALES_MULTIPLE = 16  # MXFP4's have one byte each.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """One device's `groups` products of [a group's rows, k] by [k, n], or their weight gradient."""

    m: int
    k: int
    n: int
    groups: int
    out_dtype: np.dtype
    # Of both operands. Quantised ones count as bfloat16, to which an emulation would widen them.
    dtype: np.dtype = np.dtype(jnp.bfloat16)  # noqa: RUF009
    format: Format | None = None
    four_bit: bool = False  # Whether the matrices are in 4 bits, and so widened to `dtype`.
    is_weight_grad: bool = False
    full_precision: bool = False  # Whether float32 operands must not be rounded to TF32.
    has_bias: bool = False

    def __str__(self) -> str:
        return (
            f"operands {self.dtype}, result {self.out_dtype}, "
            f"precision {'highest' if self.full_precision else 'default'}, "
            f"{'with' if self.has_bias else 'no'} bias, quantization {self.format}"
            f"{', 4-bit weights' * self.four_bit}"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """One row of the table.

    Attributes:
      backend: As `explain` and the option `grouped_gemm_backend` name it.
      name: Its own, where the backend has several.
      reason: What `explain` says of one that has a name.
      obstacle: Why it cannot run a problem on a target, or None if it can.
      format: Of its operands. One with None can run any problem on dequantised operands.
      four_bit: Whether it reads 4-bit weights, and no others. The rest need them widened first.
      fuses: Whether the experts have stages on it that gather tokens and apply the activation.
      has_scratch: Whether its handlers take scratch memory as a last result.
      attributes: Its handlers' attributes.
    """

    backend: str
    name: str | None = None
    reason: str = ""
    obstacle: Callable[[Problem, Target], str | None]
    format: Format | None = None
    four_bit: bool = False
    fuses: bool = False
    has_scratch: bool = False
    attributes: Callable[[Problem, Options], Mapping[str, Any]] = lambda *_: {}


def _why_not_on(platform: str, target: Target) -> str | None:
    if target.platform != platform:
        return f"the platform is {target.platform}, not {platform}"
    return target.why_no_kernels


def _why_not_v2(problem: Problem, target: Target) -> str | None:
    """The three guards of `enforce_v2_grouped_gemm`."""
    if why := _why_not_on("cuda", target):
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


def why_not_a_row_length(name: str, size: Any) -> str | None:
    """Why TMA cannot address rows of `size` elements. A symbolic size must be sure to fit."""
    if size % _TMA_MULTIPLE != 0:
        return f"wgmma needs {name} to be a multiple of {_TMA_MULTIPLE}, not {size}"
    if not jax.export.is_symbolic_dim(size) and size >= MAX_ROWS:
        return f"wgmma needs {name} to be below {MAX_ROWS:,}"
    return None


def _why_not_wgmma(problem: Problem, target: Target) -> str | None:
    if why := _why_not_v2(problem, target):
        return why
    if target.compute_capability != _HOPPER:
        return f"wgmma needs compute capability 9.0, not {dotted(target.compute_capability)}"
    if problem.dtype == np.float32:
        return "wgmma needs 16-bit operands, not float32"
    if 0 in (problem.m, problem.k, problem.n, problem.groups):
        return "the problem is empty"
    result_rows = problem.groups * problem.k if problem.is_weight_grad else 0
    if not jax.export.is_symbolic_dim(result_rows) and result_rows > MAX_ROWS:
        return f"wgmma needs G x K to be at most {MAX_ROWS:,}"
    return why_not_a_row_length("K", problem.k) or why_not_a_row_length("N", problem.n)


def why_not_four_bit_columns(name: str, size: Any) -> str | None:
    """Why TMA cannot address the scales of `size` columns of 4-bit weights."""
    if size % _SCALES_MULTIPLE != 0:
        return f"4-bit wgmma needs {name} to be a multiple of {_SCALES_MULTIPLE}, not {size}"
    if not jax.export.is_symbolic_dim(size) and size >= MAX_ROWS // WORDS:
        return f"4-bit wgmma needs {name} to be below {MAX_ROWS // WORDS:,}"
    return None


def _why_not_four_bit(problem: Problem, target: Target) -> str | None:
    return (
        _why_not_wgmma(problem, target)
        or why_not_four_bit_columns("K", problem.k)
        or why_not_four_bit_columns("N", problem.n)
    )


def _v2_attributes(**fixed: bool) -> Callable[[Problem, Options], Mapping[str, Any]]:
    return lambda _, options: {**fixed, "sm_margin": np.int32(options.sm_margin)}


# Fastest first.
KERNELS = (
    Kernel(
        backend="v2",
        name="wgmma_fp8",
        reason="wgmma FP8 kernel: e4m3 on compute capability 9.0",
        obstacle=_why_not_wgmma,
        format=FP8,
        fuses=True,
        has_scratch=True,
        attributes=_v2_attributes(),
    ),
    Kernel(
        backend="v2",
        name="wgmma_four_bit",
        reason="wgmma kernel that widens 4-bit weights on chip: {dtype} on compute capability 9.0",
        obstacle=_why_not_four_bit,
        four_bit=True,
        fuses=True,
        has_scratch=True,
        attributes=_v2_attributes(),
    ),
    Kernel(
        backend="v2",
        name="wgmma",
        reason="wgmma kernel: {dtype} on compute capability 9.0",
        obstacle=_why_not_wgmma,
        fuses=True,
        has_scratch=True,
        attributes=_v2_attributes(portable=False),
    ),
    Kernel(
        backend="v2",
        name="portable",
        reason="portable kernel: {why_not_faster}",
        obstacle=_why_not_v2,
        has_scratch=True,
        attributes=_v2_attributes(portable=True),
    ),
    Kernel(
        backend="v1",
        obstacle=lambda _, target: _why_not_on("cuda", target),
        attributes=lambda problem, _: {"allow_tf32": not problem.full_precision},
    ),
    Kernel(backend="cpu", obstacle=lambda _, target: _why_not_on("cpu", target)),
    Kernel(backend="reference", obstacle=lambda *_: None),
)


def kernel_of(choice: Choice) -> Kernel:
    return next(k for k in KERNELS if (k.backend, k.name) == (choice.backend, choice.kernel))


def can_fuse(choice: Choice, problem: Problem) -> bool:
    """Whether the experts have stages on the chosen kernel, for such weights."""
    kernel = kernel_of(choice) if choice.kernel else None
    return kernel is not None and kernel.fuses and kernel.four_bit == problem.four_bit


def select(problem: Problem, target: Target, options: Options) -> Choice:
    """The fastest kernel that the options allow, or a refusal. A pure function."""
    choice = _fastest(problem, target, options.grouped_gemm_backend)
    why_not_v2 = _why_not_v2(problem, target)
    if options.enforce_v2_grouped_gemm and (why_not_v2 or choice.backend != "v2"):
        refusal = f"enforce_v2_grouped_gemm is on, but {why_not_v2 or choice.reason}"
        choice = dataclasses.replace(choice, refusal=refusal)
    if options.batch_invariant and not problem.is_weight_grad and not choice.refusal:
        choice = _invariant(choice)
    if problem.format and not (choice.kernel and kernel_of(choice).format):
        name = problem.format.name
        emulated = f"{name} is emulated on dequantised operands, without {name} tensor cores"
        return dataclasses.replace(choice, reason=f"{emulated}; {choice.reason}")
    if problem.four_bit and not choice.refusal and not kernel_of(choice).four_bit:
        widened = "4-bit weights are widened in memory, a few groups at a time in a loop"
        why = _why_not_four_bit(problem, target) if choice.kernel == "wgmma" else None
        reason = "; ".join(filter(None, [widened, why, choice.reason]))
        return dataclasses.replace(choice, reason=reason, waits_for_host=True)
    return choice


def _invariant(choice: Choice) -> Choice:
    """V2 adds a row's terms in one order anyway. cuBLAS and XLA choose theirs by the shape."""
    if choice.backend == "v2":
        return choice
    if choice.backend == "cpu":
        return dataclasses.replace(choice, reason=f"{choice.reason}; {_ROW_BY_ROW}")
    refusal = f"batch_invariant is on, but the {choice.backend} backend is not: {choice.reason}"
    return dataclasses.replace(choice, refusal=refusal)


def _fastest(problem: Problem, target: Target, wanted: str) -> Choice:
    """`wanted` is "auto", a backend, or a backend and a kernel such as "v2_portable"."""
    forced = None if wanted == "auto" else f"grouped_gemm_backend is {wanted}"
    passed_over = None  # Why the last faster kernel would not do.
    for kernel in KERNELS:
        is_allowed = wanted in ("auto", kernel.backend, f"{kernel.backend}_{kernel.name}")
        if not is_allowed or kernel.format not in (None, problem.format):
            continue
        if kernel.four_bit and not problem.four_bit:
            continue
        if obstacle := kernel.obstacle(problem, target):
            passed_over = obstacle
        elif kernel.name:
            reason = kernel.reason.format(dtype=problem.dtype, why_not_faster=passed_over or forced)
            return Choice(kernel.backend, reason, kernel=kernel.name)
        elif forced or kernel.backend == "cpu":
            return Choice(kernel.backend, forced or "the platform is cpu")
        else:
            reason = str(target.why_no_kernels or passed_over)
            return Choice(kernel.backend, reason, is_fallback=True)
    return Choice(wanted.partition("_")[0], str(forced), refusal=f"{forced}, but {passed_over}")
