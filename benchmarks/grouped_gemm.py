"""Times te_jax.grouped_gemm and its rivals beside one dense product with the same FLOPs.

Each grouped result is checked before it is timed. Tables go to the terminal as Markdown.
"""

import argparse
import functools
import itertools
import os
import pathlib
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from tqdm import tqdm

from benchmarks import gemm_data, gemm_peers, gemm_report, timing
from benchmarks.gemm_cases import FORWARD, INPUT_GRAD, SUITES, WEIGHT_GRAD, Case
from benchmarks.gemm_data import Operands
from benchmarks.gemm_peers import BASELINE, PEERS, JaxPeer
from benchmarks.gemm_report import Cell, Result

# What a rival raises for a shape, dtype or GPU that it does not support.
_REFUSALS = (ValueError, RuntimeError)


class Benchmark:
    """Compiles every program up front, then runs one case at a time."""

    def __init__(self, cells: Sequence[Cell], rivals: Sequence[str], baselines: Sequence[str]):
        self._cells, self._rivals, self._baselines = cells, rivals, baselines
        self._failures: dict[Cell, dict[str, str]] = {cell: {} for cell in cells}
        self._key = jax.random.key(0)
        programs: dict[Any, jax.stages.Lowered] = {}
        for cell in cells:
            if cell.case not in programs:
                make = functools.partial(gemm_data.make_operands, cell.case)
                programs[cell.case] = jax.jit(make).lower(self._key)
            programs.update(self._lower(cell, *programs[cell.case].out_info))
        self._programs = {}
        if list(baselines) == ["xla_dense"]:
            # With nothing to check it, XLA must search cuBLAS's kernels, which needs an idle GPU.
            for key in itertools.product(cells, baselines):
                self._programs[key] = programs.pop(key).compile(
                    {"xla_gpu_enable_triton_gemm": False}
                )
        self._programs |= timing.compile_all(programs, timing.CUBLAS_ONLY)

    def _lower(
        self, cell: Cell, grouped: Operands, dense: Operands
    ) -> Iterator[tuple[Any, jax.stages.Lowered]]:
        """The cell's checks and its peers' programs, each with its key."""
        shapes = {FORWARD: grouped.dy, INPUT_GRAD: grouped.x, WEIGHT_GRAD: grouped.w}
        for product in cell.products:
            check = jax.jit(functools.partial(gemm_data.is_right, product))
            yield (cell.case, product), check.lower(grouped, shapes[product])
        for name in dict.fromkeys([*self._baselines, *self._rivals]):
            if cell.case.fp8 and not gemm_peers.takes_fp8(name):
                self._failures[cell][name] = "not timed in FP8"
            elif isinstance(peer := PEERS[name], JaxPeer):
                try:
                    yield (
                        (cell, name),
                        peer.lower(cell.products, grouped if peer.grouped else dense),
                    )
                except _REFUSALS as error:
                    self._excuse(cell, name, error)

    def _excuse(self, cell: Cell, name: str, error: Exception) -> None:
        """A rival's failure is a note under the table. Ours ends the run."""
        if gemm_peers.is_ours(name) or name in self._baselines:
            raise error
        self._failures[cell][name] = str(error).partition("\n")[0]

    def run(self, runs: int, rounds: int) -> Iterator[Result]:
        for case, cells in itertools.groupby(self._cells, lambda cell: cell.case):
            yield from self._run_case(case, list(cells), runs, rounds)

    def _run_case(self, case: Case, cells: list[Cell], runs: int, rounds: int) -> Iterator[Result]:
        grouped, dense = self._programs[case](self._key)
        for cell in cells:
            baselines = {
                name: self._checked_candidate(cell, name, dense) for name in self._baselines
            }
            trial = timing.measure(baselines, runs=1, rounds=min(rounds, 3))
            fastest = min(trial, key=lambda name: trial[name].seconds)
            candidates = {BASELINE: baselines[fastest]}
            for name in self._rivals:
                if name not in self._failures[cell]:
                    try:
                        operands = grouped if PEERS[name].grouped else dense
                        candidates[name] = self._checked_candidate(cell, name, operands)
                    except _REFUSALS as error:
                        self._excuse(cell, name, error)
            timings = timing.measure(candidates, runs=runs, rounds=rounds)
            yield Result(cell, fastest, timings, self._failures[cell])

    def _checked_candidate(self, cell: Cell, name: str, operands: Operands) -> timing.Candidate:
        peer = PEERS[name]
        if isinstance(peer, JaxPeer):
            candidate = timing.Candidate(self._programs[cell, name], (operands,))
        else:
            candidate = peer.candidate(cell.products, operands)
        if peer.grouped:
            results = candidate.call(*candidate.args)
            candidate.wait(results)
            for product, result in zip(cell.products, results, strict=True):
                if not self._programs[cell.case, product](operands, gemm_peers.as_jax(result)):
                    raise RuntimeError(f"{name} got {cell.case.name}'s {product} wrong")
        return candidate


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="grouped_gemm", description=__doc__)

    def add_list(flag: str, choices: Any, default: str) -> None:
        choices = list(dict.fromkeys(choices))
        help_ = f"any of {', '.join(choices)} (default: {default})"
        parser.add_argument(flag, nargs="+", choices=choices, metavar="NAME", help=help_)

    suites = SUITES.values()
    add_list("--suites", SUITES, "training, prefill and decode on a GPU, else cpu")
    add_list("--cases", (case.name for suite in suites for case in suite.cases), "the suites'")
    add_list("--tasks", (task for suite in suites for task in suite.tasks), "the suites'")
    add_list("--peers", PEERS, "te_jax and its rivals here")
    timing.add_arguments(parser)
    parser.add_argument("--out", type=pathlib.Path, help="a folder for JSON, Markdown and charts")
    return parser.parse_args(argv)


def select_cells(args: argparse.Namespace) -> list[Cell]:
    usual = ["cpu"] if jax.default_backend() == "cpu" else ["training", "prefill", "decode"]
    # A case named alone is found in any suite, but in FP8 only on request.
    named = [name for name, suite in SUITES.items() if not suite.cases[0].fp8]
    return [
        Cell(suite, case, task)
        for suite in dict.fromkeys(args.suites or (named if args.cases else usual))
        for case in SUITES[suite].cases
        for task in SUITES[suite].tasks
        if (not args.cases or case.name in args.cases) and (not args.tasks or task in args.tasks)
    ]


def main(argv: Sequence[str]) -> None:
    # Leaves GPU memory for torch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    args = parse_arguments(argv)
    cells, baselines = select_cells(args), gemm_peers.baselines()
    rivals = list(dict.fromkeys(args.peers or gemm_peers.default_peers()))
    peers = [BASELINE, *rivals]
    if not cells:
        sys.exit("error: no case of these suites matches --cases and --tasks")
    # `bazel run` starts elsewhere, but a relative path should mean the caller's folder.
    out = args.out and pathlib.Path(os.environ.get("BUILD_WORKING_DIRECTORY", "")) / args.out
    if out:
        out.mkdir(parents=True, exist_ok=True)

    lines = []

    def show(text: str) -> None:
        if text:
            lines.append(text)
            tqdm.write(text)
            sys.stdout.flush()

    dense = f"the faster of {' and '.join(baselines)}" if baselines[1:] else baselines[0]
    about = {**timing.environment(), BASELINE: dense, "arguments": shlex.join(argv)}
    show("; ".join(f"{name}: {value}" for name, value in about.items() if value))
    measured = Benchmark(cells, rivals, baselines).run(args.runs, args.rounds)
    progress = tqdm(measured, total=len(cells), unit="cell", leave=False, disable=None)
    suites: dict[str, list[Result]] = {}
    for suite, results in itertools.groupby(progress, lambda result: result.cell.suite):
        show(gemm_report.table_head(suite, peers))
        for result in results:
            suites.setdefault(suite, []).append(result)
            show(gemm_report.table_row(result, peers))
        show(gemm_report.table_foot(suites[suite], peers))

    if out:
        (out / "grouped_gemm.md").write_text("\n".join(lines) + "\n")
        gemm_report.write_json(
            [*itertools.chain(*suites.values())], about, out / "grouped_gemm.json"
        )
        for suite, results in suites.items():
            title = f"Grouped GEMM on {about['device']}: {suite.replace('_', ' ')}"
            gemm_report.write_chart(results, peers, title, out / f"grouped_gemm_{suite}.png")


if __name__ == "__main__":
    main(sys.argv[1:])
