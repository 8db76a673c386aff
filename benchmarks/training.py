"""What the benchmarks of training steps share."""

import itertools
import resource
from collections.abc import Iterator

import jax

from benchmarks import tables, timing


def compiler_options(profile: bool) -> dict[str, bool]:
    """Dense products go to cuBLAS, which XLA still tunes, and a profile keeps the CUDA graphs."""
    graphs = {"xla_enable_command_buffers_during_profiling": True} if profile else {}
    return {"xla_gpu_enable_triton_gemm": False, **graphs}


def peak_bytes() -> int:
    """The most that JAX has held on the GPU, or else this process's peak resident memory."""
    statistics = jax.devices()[0].memory_stats()
    if statistics:
        return statistics["peak_bytes_in_use"]
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def ranked_kernels(title: str, kernels: dict[str, list[float]]) -> Iterator[str]:
    """A table of `timing.kernel_times` for one call, the longest first. A CPU gives none."""
    if not kernels:
        return
    yield f"\n## {title}\n"
    yield tables.head("Kernel", "Launches", "Microseconds", "Share")
    ranked = dict(sorted(kernels.items(), key=lambda item: -sum(item[1])))
    ranked["All"] = list(itertools.chain(*kernels.values()))
    for kernel, times in ranked.items():
        launches, nanoseconds = (n / timing.PROFILED_CALLS for n in (len(times), sum(times)))
        share = f"{sum(times) / sum(ranked['All']):.1%}"
        yield tables.row(f"`{kernel:.100}`", f"{launches:.0f}", f"{nanoseconds / 1e3:,.0f}", share)
