"""Times a grouped GEMM's cost to the host, and its loss to an SM that another stream holds."""

import os
import statistics
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

import te_jax as te
from benchmarks import gemm_cases, timing

RUNS, ROUNDS = 3, 9


def median_of_runs(sample: Callable[[], float]) -> float:
    sample()
    runs = [statistics.median(sample() for _ in range(ROUNDS)) for _ in range(RUNS)]
    return statistics.median(runs)


def operands(m: int, k: int, n: int, groups: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    x = jax.random.normal(jax.random.key(0), (m, k), jnp.bfloat16)
    w = jax.random.normal(jax.random.key(1), (groups, k, n), jnp.bfloat16)
    return x, w, jnp.asarray(gemm_cases.uneven(m, groups), jnp.int32)


def host_seconds(calls: int = 100) -> float:
    """The time to enqueue a chain of products outside CUDA graphs, a call. XLA's part is in it."""

    def chain(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
        for _ in range(calls):
            x = te.grouped_gemm(x, w, sizes)
        return x

    args = operands(1024, 256, 256, 8)
    program = jax.jit(chain).lower(*args).compile({"xla_gpu_enable_command_buffer": ""})

    def sample() -> float:
        start = time.perf_counter()
        result = program(*args)
        enqueued = time.perf_counter()
        result.block_until_ready()
        return (enqueued - start) / calls

    return median_of_runs(sample)


def product_seconds(margin: int, hold_an_sm: bool) -> float:
    """qwen3_up's forward product, alone or while a kernel of torch's spins on one SM."""
    import torch

    with te.config.sm_margin(margin):
        args = operands(131072, 2048, 1536, 128)
        product = timing.Candidate(jax.jit(te.grouped_gemm).lower(*args).compile(), args)
    other_stream = torch.cuda.Stream()

    def sample() -> float:
        with torch.cuda.stream(other_stream):
            torch.cuda._sleep(10**8)  # Cycles: several times as long as the burst.
        if not hold_an_sm:
            other_stream.synchronize()
        seconds = product.burst(10)
        other_stream.synchronize()
        return seconds

    return median_of_runs(sample)


def main() -> None:
    # Leaves GPU memory for torch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() == "cpu":
        sys.exit("error: this benchmark needs a GPU")
    timing.print_environment()
    print(f"Host time a call: {host_seconds() * 1e6:.1f} µs\n")
    print("| sm_margin | Alone, µs | With an SM held, µs |\n|---|---|---|")
    for margin in 0, 4:
        alone, held = (product_seconds(margin, hold) * 1e6 for hold in (False, True))
        print(f"| {margin} | {alone:.0f} | {held:.0f} |")


if __name__ == "__main__":
    main()
