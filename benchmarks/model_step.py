"""Times a whole Granite model's training step on te_jax and on its peers.

The weights are random, and they, the activations and AdamW's moments are bfloat16. Each row has
processes of its own. First all rows compile at once, into JAX's compilation cache. Then they take
turns with the whole card, so that the peak memory is the row's own.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

import te_jax as te
from benchmarks import tables, timing, training
from benchmarks.model_rows import ROWS, JaxRow, Workload
from examples import granite

_MEMORY_FRACTION = "0.92"
_WARM_UP_STEPS = 2
_HOPPER_TERAFLOPS = 989  # Dense bfloat16, on the H100 SXM and the H200.
_COLUMNS = "", "Tokens/s", "To te_jax", "MFU", "Peak GiB", "ms a step, by run", "Loss", "Software"


@dataclasses.dataclass(frozen=True)
class Result:
    time: timing.Timing
    peak_bytes: int
    losses: tuple[float, float]  # The first step's and the last's, on one batch.
    kernels: dict[str, list[float]]
    device: str
    software: str


# In a row's processes


def _set_up(cache: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _compile(name: str, workload: Workload, profile: bool) -> str | None:
    """Fills the cache, or says why the row cannot run."""
    if obstacle := ROWS[name].obstacle():
        return obstacle
    ROWS[name].compile(workload, profile)
    return None


def _measure(name: str, workload: Workload, args: argparse.Namespace) -> Result:
    step, peak_bytes, device, software = ROWS[name].trainer(workload, args.profile)
    first_loss = float(step.call())
    step.burst(_WARM_UP_STEPS)
    runs = timing.Timing(tuple(step.burst(args.steps) for _ in range(args.runs)))
    losses = first_loss, float(step.call())
    is_profiled = args.profile and isinstance(ROWS[name], JaxRow)
    kernels = timing.kernel_times(step) if is_profiled else {}
    return Result(runs, peak_bytes(), losses, kernels, device, software)


# In the first process, which never touches the card


def _process(cache: Path, **environment: str) -> concurrent.futures.Executor:
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(1, context, _set_up, (cache, environment))


def _failure(error: Exception) -> str:
    if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
        return "out of memory"
    traceback.print_exception(error)
    return f"failed: {type(error).__name__}"


def run_rows(workload: Workload, args: argparse.Namespace) -> Iterator[tuple[str, Result | str]]:
    """Yields each row's name with its result, or with why it has none."""
    with contextlib.ExitStack() as stack:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fraction = os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", _MEMORY_FRACTION)
        started, compiled, timers = time.perf_counter(), {}, {}
        with contextlib.ExitStack() as compilers:
            for name in args.rows:
                compiler = _process(cache / name, XLA_PYTHON_CLIENT_PREALLOCATE="false")
                compilers.enter_context(compiler)
                compiled[name] = compiler.submit(_compile, name, workload, args.profile)
                timers[name] = _process(cache / name, XLA_PYTHON_CLIENT_MEM_FRACTION=fraction)
                stack.enter_context(timers[name])
            concurrent.futures.wait([timers[name].submit(_import, name) for name in timers])
        print(f"Compiled in {time.perf_counter() - started:.0f} s", file=sys.stderr)

        for name, timer in timers.items():
            try:
                with timer:  # Its end frees the card.
                    if obstacle := compiled[name].result():
                        outcome: Result | str = f"not run: {obstacle}"
                    else:
                        outcome = timer.submit(_measure, name, workload, args).result()
            except Exception as error:  # The other rows are still worth having.
                outcome = _failure(error)
            yield name, outcome


def _import(name: str) -> None:
    ROWS[name].import_libraries()


def _cells(
    result: Result, ours: Result | None, workload: Workload, peak: float | None
) -> list[str]:
    seconds = result.time.seconds
    if peak is None and any(card in result.device for card in ("H100 80GB HBM3", "H200")):
        peak = None if "NVL" in result.device else _HOPPER_TERAFLOPS
    return [
        f"{workload.tokens / seconds:,.0f}",
        f"{ours.time.seconds / seconds:.3f}" if ours else "",
        f"{workload.flops / seconds / (peak * 1e12):.3f}" if peak else "",
        f"{result.peak_bytes / 2**30:.1f}",
        ", ".join(f"{run * 1e3:.1f}" for run in result.time.runs),
        "{:.3f} to {:.3f}".format(*result.losses),
        f"{result.software} on {result.device}",
    ]


def _shape(text: str) -> granite.Config:
    if text in granite.SHAPES:
        return granite.SHAPES[text]
    try:
        layers, heads, hidden, width, experts, top_k, vocabulary = map(
            timing.positive, text.split(",")
        )
        router = te.RouterConfig(top_k=top_k)
        moe = te.MoEConfig(
            num_experts=experts, hidden_size=hidden, expert_size=width, router=router
        )
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text} is no shape: {error}") from None
    if hidden % (2 * heads):
        raise argparse.ArgumentTypeError(f"H={hidden} does not give {heads} heads of an even size")
    return granite.Config(moe, layers, heads, heads, vocabulary)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    add("--shape", type=_shape, default="3b", help="1b, 3b (the default) or L,heads,H,F,E,k,V")
    add("--batch", type=timing.positive, default=2, help="sequences in a step (default: 2)")
    add("--length", type=timing.positive, default=4096, help="tokens in a sequence (default: 4096)")
    add("--runs", type=timing.positive, default=3, help="a figure is their median (default: 3)")
    add("--steps", type=timing.positive, default=10, help="in a run (default: 10)")
    add("--peak_teraflops", type=float, help="for MFU; known for the H100 SXM and the H200")
    add("--profile", action="store_true", help="also list each JAX row's time on a GPU by kernel")
    args = parser.parse_args(argv)
    args.rows = [name for name in ROWS if name in args.rows]
    return args


def main(argv: Sequence[str]) -> None:
    args = parse_arguments(argv)
    workload = Workload(args.shape, args.batch, args.length)
    print(f"{args.batch} x {args.length:,} tokens and {workload.flops / 1e12:.3g} TFLOP a step\n")
    print(tables.head(*_COLUMNS), flush=True)
    results: dict[str, Result] = {}
    has_failed = False
    for name, outcome in run_rows(workload, args):
        if isinstance(outcome, str):
            has_failed |= outcome.startswith("failed")
            cells = [outcome, *[""] * (len(_COLUMNS) - 2)]
        else:
            results[name] = outcome
            cells = _cells(outcome, results.get("te_jax"), workload, args.peak_teraflops)
        print(tables.row(ROWS[name].title, *cells), flush=True)
    for name, result in results.items():
        for line in training.ranked_kernels(ROWS[name].title, result.kernels):
            print(line)
    if has_failed:
        sys.exit("error: a row failed, and its traceback is above")


if __name__ == "__main__":
    main(sys.argv[1:])
