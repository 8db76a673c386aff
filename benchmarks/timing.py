"""How every benchmark here measures time.

A GPU throttles at its power limit, so the same call can be a fifth slower from one minute to the
next. Candidates therefore take turns, in short bursts and in shuffled order, and a result is best
read as a ratio to a baseline that was timed in the same rounds.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import os
import pathlib
import platform
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

import te_jax

Key = TypeVar("Key")

# Compiler options under which XLA hands each product to cuBLAS, and times nothing as it compiles.
# cuBLAS's first guess can be twice too slow for a long reduction, so do not trust it as a baseline.
CUBLAS_ONLY = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}

ROUNDS = 7
PROFILED_CALLS = 5

# A call this long leaves the others' memory cold, so each of their bursts follows an untimed call.
_SLOW_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Candidate:
    """`call(*args)` starts the work, and `wait(its result)` returns when it is done."""

    call: Callable[..., Any]
    args: tuple[Any, ...] = ()
    wait: Callable[[Any], Any] = jax.block_until_ready

    def burst(self, calls: int) -> float:
        """Seconds a call. Calls queue up on the device, which hides their dispatch."""
        start = time.perf_counter()
        for _ in range(calls - 1):
            self.call(*self.args)
        self.wait(self.call(*self.args))
        return (time.perf_counter() - start) / calls


@dataclasses.dataclass(frozen=True)
class Timing:
    """A candidate's seconds a call in each run."""

    runs: tuple[float, ...]

    @property
    def seconds(self) -> float:
        return statistics.median(self.runs)

    def speed_relative_to(self, baseline: "Timing") -> float:
        """Above 1 if faster than `baseline`. It is the median of each run's ratio."""
        return statistics.median(b / s for b, s in zip(baseline.runs, self.runs, strict=True))


def measure(
    candidates: Mapping[Key, Candidate],
    *,
    runs: int = 3,
    rounds: int = ROUNDS,
    burst_seconds: float = 0.1,
) -> dict[Key, Timing]:
    """Times the candidates in turns. A run's time is the median of its rounds."""
    estimates = {key: _estimate_seconds(c, burst_seconds) for key, c in candidates.items()}
    slow = {key for key, seconds in estimates.items() if seconds > _SLOW_SECONDS}
    order, shuffler = list(candidates), random.Random(0)
    bursts: dict[Key, list[float]] = {key: [] for key in candidates}
    for _ in range(runs * rounds):
        shuffler.shuffle(order)
        for key in order:
            if slow and key not in slow:
                candidates[key].burst(1)
            calls = max(1, round(burst_seconds / estimates[key]))
            bursts[key].append(candidates[key].burst(calls))
    starts = range(0, runs * rounds, rounds)
    return {
        key: Timing(tuple(statistics.median(times[start : start + rounds]) for start in starts))
        for key, times in bursts.items()
    }


def _estimate_seconds(candidate: Candidate, burst_seconds: float) -> float:
    candidate.burst(2)  # Loads the kernels and grows the allocator's pool.
    rough = candidate.burst(2)
    # So short a burst is mostly the wait at its end, if the calls are quick.
    calls = round(burst_seconds / rough)
    return candidate.burst(calls) if calls > 2 else rough


def kernel_times(candidate: Candidate) -> dict[str, list[float]]:
    """Each GPU kernel's nanoseconds over `PROFILED_CALLS` calls, in order of first launch."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            candidate.burst(PROFILED_CALLS)
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    events = [
        event
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
    times = collections.defaultdict(list)
    for event in sorted(events, key=lambda event: event.start_ns):
        # Drops the return type, the namespaces, the arguments and the numbers of XLA's fusions.
        name = re.sub(
            r"^void |(\(anonymous namespace\)|\w+)::|(?<=[\w>])\(.*|_\d+$", "", event.name
        )
        times[name].append(event.duration_ns)
    return times


def kernel_rows(candidate: Candidate, layers: int) -> list[tuple[str, str, str]]:
    """Each kernel's name, launches and microseconds, for one of the `layers` in a call."""
    calls = PROFILED_CALLS * layers
    return [
        (f"`{kernel}`", f"{len(times) / calls:.3g}", f"{sum(times) / calls / 1e3:.1f}")
        for kernel, times in kernel_times(candidate).items()
    ]


def compile_all(
    programs: Mapping[Key, jax.stages.Lowered], options: Mapping[str, Any] | None = None
) -> dict[Key, jax.stages.Compiled]:
    """Compiles on every core. Call it before measuring, which needs an idle host."""
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compiled = pool.map(lambda program: program.compile(options), programs.values())
        return dict(zip(programs, compiled, strict=True))


def environment() -> dict[str, str]:
    """What a published figure must name."""
    device = jax.devices()[0]
    cores = f"{len(os.sched_getaffinity(0))} {platform.machine()} CPU cores"
    return {
        "device": cores if device.platform == "cpu" else device.device_kind,
        "jax": jax.__version__,
        "te_jax": te_jax.__version__,
    }


def print_environment() -> None:
    print("; ".join(f"{name}: {value}" for name, value in environment().items()))


def positive(text: str) -> int:
    """The type of a command line's counts."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags for `measure`."""
    add = parser.add_argument
    add("--runs", type=positive, default=3, help="a figure is their median (default: 3)")
    add("--rounds", type=positive, default=ROUNDS, help="turns that each candidate takes in a run")
