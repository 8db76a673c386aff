"""`explain`: what each te_jax call in a function would run on, without running anything."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import backend, core

from te_jax._src.core import versions
from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, local_gpu
from te_jax._src.core.primitive import Primitive
from te_jax._src.core.shortcut import shortcut_p
from te_jax._src.gemm import ragged_dot

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_IN_A_LOOP = "; a vmap runs it in a loop, once for each example"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallReport:
    """One kernel-level step of a public function or of its gradient."""

    op: str  # The public function.
    step: str  # The primitive.
    is_backward: bool
    backend: str
    kernel: str | None  # Which of V2's, such as "wgmma", "portable" or "few_tokens".
    reason: str
    refused: bool  # Whether compiling it raises; `reason` then says why.
    graph_safe: bool
    stream: str  # "compute" or "collective"
    source: str  # "file.py:12"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The calls in program order. It prints as a table."""

    platform: str
    calls: tuple[CallReport, ...]

    def __repr__(self) -> str:
        if not self.calls:
            return "No te_jax calls."
        table = [("op", "step", "backend", "graph-safe", "stream", "source", "reason")]
        table += [
            (
                call.op + (" (backward)" if call.is_backward else ""),
                call.step,
                call.backend,
                "yes" if call.graph_safe else "no",
                call.stream,
                call.source,
                ("REFUSED: " if call.refused else "") + call.reason,
            )
            for call in self.calls
        ]
        return as_table(table)


def as_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Report:
    """Traces `fn(*args)` and reports each te_jax call in it. Nothing is compiled or run.

    To see the backward pass too, explain `jax.grad(fn)`. What enforcement would refuse is reported
    and does not raise.

    Args:
      fn: Any function that `jax.jit` accepts.
      *args: Arrays or `jax.ShapeDtypeStruct`s, or pytrees of them.
      platform: By default JAX's own. "cuda" works without a GPU: it then answers for an H100, or
        for the option `compute_capability`.
    """
    platform = default_platform() if platform is None else platform
    platform = "cuda" if platform == "gpu" else platform
    if platform not in _PLATFORMS and platform not in backend.backends():
        raise ValueError(f"platform must be one of {', '.join(_PLATFORMS)}; got {platform!r}.")
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    return Report(platform, tuple(_walk(jaxpr, platform, None)))


def default_platform() -> str:
    platform = jax.default_backend()
    if platform == "gpu":
        return "cuda" if local_gpu() else "rocm"
    return platform


def _walk(jaxpr: Any, platform: str, outer_type: str | None) -> Iterator[CallReport]:
    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            own_type = versions.current_compute_type() or equation.params.get("compute_type")
            compute_type = own_type or outer_type
            with versions.annotations(compute_type, None):
                chosen = _choose(equation, platform)
        if chosen:
            yield _row(equation, *chosen, compute_type)
            continue
        for inner in core.jaxprs_in_params(equation.params):
            yield from _walk(inner, platform, compute_type)


def _choose(equation: Any, platform: str) -> tuple[Call, Choice] | None:
    avals, params = [variable.aval for variable in equation.invars], equation.params
    if isinstance(equation.primitive, Primitive):
        return params["call"], equation.primitive.choose(platform, avals, **params)
    if equation.primitive is shortcut_p:
        choice = params["shortcut"].choose(platform, params["call"])
        return (params["call"], choice) if choice else None
    if ragged_dot.is_replaced(equation):
        call = Call.here("ragged_dot", equation.source_info)
        return call, ragged_dot.choose(platform, avals, call, params)
    return None


def _row(equation: Any, call: Call, choice: Choice, compute_type: str | None) -> CallReport:
    annotation = (equation.ctx.xla_metadata or {}).get("_xla_stream_annotation")
    is_collective = compute_type == "gpu_stream:collective" or annotation == "collective"
    return CallReport(
        op=call.op,
        step=equation.params.get("shortcut", equation.primitive).name.removeprefix("te_"),
        is_backward=call.is_backward,
        backend=choice.backend,
        kernel=choice.kernel,
        reason="; ".join([choice.refusal or choice.reason, *call.remarks])
        + _IN_A_LOOP * call.is_looped,
        refused=choice.refusal is not None,
        graph_safe=choice.graph_safe,
        stream="collective" if is_collective else choice.stream,
        source=call.source,
    )
