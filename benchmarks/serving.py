"""Times te_jax.moe as a server runs it: forward only, router included, in each format of weights.

A program holds several calls on different tokens, so that the weights come from memory and not
from cache. Each result is checked before it is timed. Tables go to the terminal as Markdown.
"""

import argparse
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import te_jax as te
from benchmarks import moe_torch, serving_humming, tables, timing
from benchmarks.moe_cases import Case, check_close, plain_layer
from benchmarks.timing import Candidate

CASES = {
    case.name: case
    for case in (Case("qwen3_30b", 0, 2048, 768, 128, 8), Case("gptoss_20b", 0, 2880, 2880, 32, 4))
}
FORMATS = ("bf16", "fp8", "mxfp4", "int4")
TOKENS = (1, 8, 64, 512, 4096)
OURS, INVARIANT, HUMMING = "te_jax", "te_jax, batch_invariant", "Humming's two products alone"
_CHECKED_TOKENS = 8
# About twice what the roundings add up to.
_TOLERANCE, _FP8_TOLERANCE = 0.03, 0.12


class Cell(NamedTuple):
    case: Case
    format: str
    tokens: int
    runner: str


def make_params(case: Case, format: str, key: jax.Array) -> te.MoEParams:
    params = te.init_moe(key, case.config, jnp.bfloat16)
    return params if format == "bf16" else te.quantize_experts(params, case.config, format=format)


def make_batches(case: Case, tokens: int) -> list[np.ndarray]:
    shape = 16 if tokens < 512 else 2, tokens, case.hidden_size
    return list(np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.bfloat16))


def serve(cell: Cell, batches: Sequence[jax.Array], params: te.MoEParams) -> list[jax.Array]:
    outputs: list[jax.Array] = []
    with te.config.batch_invariant(cell.runner == INVARIANT):
        for x in batches:
            x, outputs = jax.lax.optimization_barrier((x, outputs))  # One call after another
            outputs.append(te.moe(x, params, cell.case.config)[0])
    return outputs


def routing_of(case: Case, x: jax.Array, params: te.MoEParams) -> tuple[np.ndarray, np.ndarray]:
    """Ids and weights [T, k]."""
    logits = np.asarray(x, np.float32) @ np.asarray(params.router, np.float32)
    ids = np.argsort(-logits)[:, : case.top_k]
    scores = np.exp(np.take_along_axis(logits, ids, 1))
    return ids.astype(np.int32), scores / scores.sum(1, keepdims=True)


class Benchmark:
    def __init__(self, args: argparse.Namespace):
        self._args, self._key = args, jax.random.key(0)
        self._cases = [CASES[name] for name in args.cases] if args.shape is None else [args.shape]
        self._programs: dict[Any, jax.stages.Compiled] = {}
        self.profiles: list[str] = []

    def _runners(self, format: str) -> list[str]:
        has_humming = format == "mxfp4" and moe_torch.has("humming")
        return [OURS, *[INVARIANT] * self._args.batch_invariant, *[HUMMING] * has_humming]

    def prepare(self) -> None:
        ours, others = {}, {}
        for case in self._cases:
            for format in self._args.formats:
                make = jax.jit(functools.partial(make_params, case, format)).lower(self._key)
                rows = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
                sample = rows((_CHECKED_TOKENS, case.hidden_size))
                plain = jax.jit(functools.partial(plain_layer, case)).lower(sample, make.out_info)
                others |= {(case, format, "params"): make, (case, format, "plain"): plain}
                for tokens in self._args.tokens:
                    batches = [rows(x.shape) for x in self._batches(case, tokens)]
                    for runner in set(self._runners(format)) - {HUMMING}:
                        cell = Cell(case, format, tokens, runner)
                        program = jax.jit(functools.partial(serve, cell))
                        ours[cell] = program.lower(batches, make.out_info)
        options = {"xla_enable_command_buffers_during_profiling": True}
        self._programs = timing.compile_all(others, timing.CUBLAS_ONLY)
        self._programs |= timing.compile_all(ours, options if self._args.profile else None)

    @staticmethod
    @functools.cache
    def _batches(case: Case, tokens: int) -> list[jax.Array]:
        return jax.device_put(make_batches(case, tokens))

    def _checked(self, cell: Cell, params: te.MoEParams, routings: Any) -> Candidate:
        batches = self._batches(cell.case, cell.tokens)
        if cell.runner == HUMMING:
            candidate, outputs = serving_humming.products(batches, routings, params.experts)
        else:
            candidate = Candidate(self._programs[cell], (batches, params))
            outputs = candidate.call(*candidate.args)
        x, actual = (np.concatenate(rows)[-_CHECKED_TOKENS:] for rows in (batches, outputs))
        expected = self._programs[cell.case, cell.format, "plain"](x, params)
        tolerance = _FP8_TOLERANCE if cell.format == "fp8" else _TOLERANCE
        check_close(str(cell), actual, expected, tolerance)
        return candidate

    def _microseconds(self, case: Case, format: str) -> dict[str, list[float]]:
        """A figure for each number of tokens: of each runner, and of reading the weights once."""
        args, params = self._args, self._programs[case, format, "params"](self._key)
        expert_bytes = sum(a.nbytes for a in jax.tree.leaves(params.experts)) / case.num_experts
        figures: dict[str, list[float]] = {name: [] for name in (*self._runners(format), "floor")}
        for tokens in args.tokens:
            routings = [routing_of(case, x, params) for x in self._batches(case, tokens)]
            cells = [Cell(case, format, tokens, runner) for runner in self._runners(format)]
            candidates = {cell: self._checked(cell, params, routings) for cell in cells}
            times = timing.measure(
                candidates, runs=args.runs, rounds=args.rounds, burst_seconds=args.burst
            )
            for cell, time in times.items():
                figures[cell.runner].append(time.seconds / len(routings) * 1e6)
            used = np.mean([len(np.unique(ids)) for ids, _ in routings])
            figures["floor"].append(used * expert_bytes / args.bandwidth / 1e6)
            if args.profile:
                self._profile(cells[0], candidates[cells[0]], len(routings))
        return figures

    def table(self) -> Iterator[str]:
        yield "\n## Microseconds a call, by the number of tokens\n"
        yield tables.head("Case", "Weights", "", *map(str, self._args.tokens))
        for case in self._cases:
            for format in self._args.formats:
                for name, figures in self._microseconds(case, format).items():
                    cells = (f"{figure:.{int(figure < 100)}f}" for figure in figures)
                    yield tables.row(case.name, format, name, *cells)

    def _profile(self, cell: Cell, candidate: Candidate, calls: int) -> None:
        """A kernel that starts early is counted from then on, so the times overlap."""
        title = f"\n## {cell.case.name}, {cell.format}, {cell.tokens} tokens\n"
        self.profiles += [title, tables.head("Kernel", "Launches", "Microseconds")]
        self.profiles += (tables.row(*row) for row in timing.kernel_rows(candidate, calls))


def _shape(text: str) -> Case:
    return Case("custom", 0, *map(int, text.split(",")))


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    add("--shape", type=_shape, metavar="H,F,E,k", help="your own layer, in place of every case")
    add("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    add("--tokens", nargs="+", type=int, default=TOKENS)
    add("--batch_invariant", action="store_true", help="also time the layer with that option")
    add("--bandwidth", type=float, default=2.95, help="the floor's TB/s; the default is an H100's")
    timing.add_arguments(parser)
    add("--burst", type=float, default=0.1, help="the seconds of a turn")
    add("--profile", action="store_true", help="also list te_jax's time kernel by kernel")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> None:
    # Leaves GPU memory for torch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    args = parse_arguments(argv)
    if jax.default_backend() == "cpu" and args.shape is None:
        sys.exit("error: the cases are sized for a GPU; on a CPU, try --shape 128,64,8,2")
    timing.print_environment()
    benchmark = Benchmark(args)
    benchmark.prepare()
    for line in benchmark.table():
        print(line, flush=True)
    print(*benchmark.profiles, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
