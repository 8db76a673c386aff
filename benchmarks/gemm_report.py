"""The grouped GEMM benchmark's results as Markdown tables, JSON and a chart."""

import dataclasses
import json
import pathlib
import statistics
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from benchmarks import tables
from benchmarks.gemm_cases import PRODUCTS, SUITES, VALUE_AND_GRAD, Case
from benchmarks.gemm_peers import BASELINE
from benchmarks.timing import Timing


@dataclasses.dataclass(frozen=True)
class Cell:
    """One task on one case: a row of a table."""

    suite: str
    case: Case
    task: str

    @property
    def products(self) -> tuple[str, ...]:
        return PRODUCTS if self.task == VALUE_AND_GRAD else (self.task,)

    def figures(self, seconds: float) -> dict[str, float]:
        """Keyed by unit. Only useful work counts."""
        case = self.case
        flops = 2 * case.used_rows * case.k * case.n * len(self.products)
        weights = int(np.count_nonzero(case.sizes)) * case.k * case.n
        weight_bytes = weights * (1 if case.fp8 else jnp.dtype(case.dtype).itemsize)
        return {
            "ms": seconds * 1e3,
            "TFLOP/s": flops / seconds / 1e12,
            "TB/s": weight_bytes / seconds / 1e12,
        }


@dataclasses.dataclass(frozen=True)
class Result:
    cell: Cell
    baseline: str  # The peer that stands as dense.
    timings: Mapping[str, Timing]
    failures: Mapping[str, str]  # Why a peer has no timing.

    def ratio(self, peer: str) -> float:
        """The peer's speed over dense's."""
        return self.timings[peer].speed_relative_to(self.timings[BASELINE])

    def describe(self, peer: str) -> str:
        if peer not in self.timings:
            return "n/a"
        unit = SUITES[self.cell.suite].unit
        figure = self.cell.figures(self.timings[peer].seconds)[unit]
        text = f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}"
        if unit == "TB/s":  # Dense reads only one group's weights, so it is no yardstick.
            return "" if peer == BASELINE else text
        return text if peer == BASELINE else f"{text} ({_format_ratio(self.ratio(peer))})"


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}"


def table_head(suite: str, peers: Sequence[str]) -> str:
    unit = SUITES[suite].unit
    note = "of the weights that have rows" if unit == "TB/s" else "(speed relative to dense)"
    titles = ["Case", "M", "K", "N", "G", "Task", *peers]
    return f"\n## {suite}\n\n{unit} {note}\n\n{tables.head(*titles)}"


def table_row(result: Result, peers: Sequence[str]) -> str:
    case = result.cell.case
    shape = [case.name, case.m, case.k, case.n, case.groups, result.cell.task]
    return tables.row(*shape, *map(result.describe, peers))


def table_foot(results: Sequence[Result], peers: Sequence[str]) -> str:
    """One suite's geometric means, for peers that ran every cell, and why the others did not."""

    def mean_row(task: str, chosen: Sequence[Result]) -> str:
        means = [
            _format_ratio(statistics.geometric_mean(result.ratio(peer) for result in chosen))
            if all(peer in result.timings for result in chosen)
            else "n/a"
            for peer in peers
        ]
        return tables.row("Geometric mean", "", "", "", "", task, *means)

    lines = []
    tasks = list(dict.fromkeys(result.cell.task for result in results))
    if SUITES[results[0].cell.suite].unit == "TFLOP/s" and len(results) > len(tasks):
        lines += [mean_row(task, [r for r in results if r.cell.task == task]) for task in tasks]
        lines += [mean_row("all", results)] if len(tasks) > 1 else []
    notes = [
        f"- {peer}, {result.cell.case.name}, {result.cell.task}: {why}"
        for result in results
        for peer, why in result.failures.items()
    ]
    return "\n".join([*lines, "", *notes] if notes else lines)


def write_json(results: Sequence[Result], about: Mapping[str, object], path: pathlib.Path) -> None:
    def record(result: Result) -> dict[str, object]:
        cell = result.cell
        peers = {
            peer: {
                **cell.figures(timing.seconds),
                "ratio_to_dense": result.ratio(peer),
                "seconds_by_run": timing.runs,
            }
            for peer, timing in result.timings.items()
        }
        case = {**dataclasses.asdict(cell.case), "load": cell.case.load.__name__}
        outcome = {BASELINE: result.baseline, "peers": peers, "failures": result.failures}
        return {"suite": cell.suite, "case": case, "task": cell.task, **outcome}

    path.write_text(json.dumps({**about, "results": list(map(record, results))}, indent=1) + "\n")


def write_chart(
    results: Sequence[Result], peers: Sequence[str], title: str, path: pathlib.Path
) -> None:
    """One suite's bars: a panel for each task, a cluster for each case."""
    from matplotlib.figure import Figure

    by_bandwidth = SUITES[results[0].cell.suite].unit == "TB/s"

    def height(result: Result, peer: str) -> float:
        if peer not in result.timings:
            return np.nan
        bandwidth = result.cell.figures(result.timings[peer].seconds)["TB/s"]
        return bandwidth if by_bandwidth else result.ratio(peer)

    rivals = [peer for peer in peers if peer != BASELINE]
    tasks = list(dict.fromkeys(result.cell.task for result in results))
    figure = Figure((11, 1 + 2.2 * len(tasks)), layout="constrained")
    panels = figure.subplots(len(tasks), sharex=True, sharey=True, squeeze=False)[:, 0]
    for task, axes in zip(tasks, panels, strict=True):
        chosen = [result for result in results if result.cell.task == task]
        centres, width = np.arange(len(chosen)), 0.8 / len(rivals)
        for index, peer in enumerate(rivals):
            places = centres + (index + 0.5) * width - 0.4
            bars = axes.bar(places, [height(result, peer) for result in chosen], width, label=peer)
            axes.bar_label(bars, fmt="%.2f", fontsize=7)
        if not by_bandwidth:
            axes.axhline(1, color="gray", linewidth=0.8, linestyle="--", zorder=0)
        axes.set_title(task.replace("_", " "), loc="left", fontsize=10)
        axes.set_ylabel("TB/s of weights" if by_bandwidth else "speed / dense")
        axes.set_xticks(centres, [result.cell.case.name for result in chosen], fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    handles, _ = panels[0].get_legend_handles_labels()
    figure.legend(handles=handles, loc="outside lower center", ncols=len(rivals), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
