"""Times te_jax.moe beside the experts' products alone, perfectly balanced, on cuBLAS.

Each result is checked before it is timed. Tables go to the terminal as Markdown.
"""

import argparse
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import moe_cases, moe_steps, moe_torch, tables, timing
from benchmarks.moe_cases import CASES, FORWARD, TRAINING, Case
from benchmarks.moe_steps import STACKS, VARIANTS
from benchmarks.timing import Candidate

SUITES = ("training", "steps", "stack", "decode", "scaling", "fp8", "separate_gate")
TASKS = (FORWARD, TRAINING)
OURS_SEPARATE = "te_jax with a separate gate"
DENSE, OURS, OURS_FP8, SONIC = "dense", "te_jax", "te_jax FP8", "SonicMoE"
_DECODE = "decode"
_MIB = 2**20
_DECODE_TOKENS = (1, 64)
_DECODE_STEPS = 16
_SCALING = 10
# About twice what the roundings add up to.
_TOLERANCES = {OURS: 0.03, OURS_SEPARATE: 0.03, SONIC: 0.03, OURS_FP8: 0.12}
_SUMS_TOLERANCE = 2**-8  # XLA sums terms that were rounded to bfloat16.


def _head(title: str, *columns: str) -> str:
    return f"\n## {title}\n\n{tables.head(*columns)}"


def _teraflops(case: Case, task: str, time: timing.Timing) -> str:
    rate = case.flops(task) / time.seconds / 1e12
    return f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"


def _program(case: Case, task: str) -> Callable[[Any], Any]:
    if task == _DECODE:
        return lambda operands: moe_cases.decode(case, _DECODE_STEPS, operands)[0]
    return functools.partial(moe_cases.layer, case, task)


def _check_sums(*candidates: Candidate) -> None:
    """Compares the first expert's gradients, in every layer."""
    actual, expected = (c.call(*c.args)[1].experts.wi[:, 0] for c in candidates)
    moe_cases.check_close("The sum in place", actual, expected, _SUMS_TOLERANCE)


class Benchmark:
    """Each suite yields its table's lines. `prepare` compiles what they will need beforehand."""

    def __init__(self, args: argparse.Namespace):
        self._args, self._key = args, jax.random.key(0)
        self._cases = [CASES[name] for name in args.cases] if args.shape is None else [args.shape]
        self._programs: dict[Any, jax.stages.Compiled] = {}
        self._profiles: list[str] = []

    def _typical_case(self) -> Case:
        return self._args.shape or CASES["qwen3_30b"]

    def _decode_cases(self) -> list[Case]:
        case = self._typical_case()
        return [dataclasses.replace(case, tokens=n * _DECODE_STEPS) for n in _DECODE_TOKENS]

    def _scaling_cases(self) -> list[Case]:
        case = self._args.shape or CASES["fine_7b"]
        return [case, dataclasses.replace(case, tokens=_SCALING * case.tokens)]

    def _gate_tasks(self) -> list[tuple[Case, str]]:
        return [(c, TRAINING) for c in self._cases] + [(c, _DECODE) for c in self._decode_cases()]

    def prepare(self) -> None:
        ours: dict[Any, jax.stages.Lowered] = {}
        others: dict[Any, jax.stages.Lowered] = {}

        def lower(programs: dict, key: Any, function: Callable[..., Any], *args: Any) -> Any:
            if key not in programs:
                programs[key] = jax.jit(function).lower(*args)
            return programs[key].out_info

        def operands(case: Case) -> Any:
            bound = functools.partial(moe_cases.make_operands, case)
            return lower(others, (case, "operands"), bound, self._key)

        def layer(case: Case, task: str) -> None:
            bound = functools.partial(moe_cases.expected_sample, case)
            lower(others, (case, "sample"), bound, operands(case))
            lower(ours, (case, task, OURS), _program(case, task), operands(case))

        for case in self._cases if "training" in self._args.suites else ():
            bound = functools.partial(moe_cases.make_balanced, case)
            dense = lower(others, (case, "rows"), bound, self._key), operands(case).params.experts
            for task in TASKS:
                layer(case, task)
                lower(others, (case, task, DENSE), functools.partial(moe_cases.dense, task), *dense)
        for case in self._cases if "steps" in self._args.suites else ():
            layer(case, TRAINING)
            for variant in VARIANTS.values():
                bound = functools.partial(variant.inputs, case)
                inputs = lower(others, (case, variant, "inputs"), bound, operands(case))
                with jax.set_mesh(variant.mesh()):
                    lower(ours, (case, variant), functools.partial(variant.step, case), *inputs)
        if "stack" in self._args.suites:
            case = self._typical_case()
            stack = lower(others, "stack", functools.partial(moe_steps.make_stack, case), self._key)
            for name, (program, _) in STACKS.items():
                lower(ours, name, functools.partial(program, case), stack)
        for case in self._decode_cases() if "decode" in self._args.suites else ():
            lower(ours, (case, _DECODE, OURS), _program(case, _DECODE), operands(case))
            decode = functools.partial(moe_cases.decode, case, _DECODE_STEPS)
            lower(others, (case, "used"), lambda inputs, f=decode: f(inputs)[1], operands(case))
        for case in self._scaling_cases() if "scaling" in self._args.suites else ():
            layer(case, TRAINING)
        for case in self._cases if "fp8" in self._args.suites else ():
            layer(case, FORWARD)
            rounded = lower(others, (case, "quantized"), moe_cases.quantized, operands(case))
            lower(
                ours, (case, OURS_FP8), functools.partial(moe_cases.layer, case, FORWARD), rounded
            )
        for case, task in self._gate_tasks() if "separate_gate" in self._args.suites else ():
            if task == TRAINING:
                layer(case, task)
            pair = lower(others, (case, "separated"), moe_cases.separated, operands(case))
            for name, inputs in (OURS, operands(case)), (OURS_SEPARATE, pair):
                lower(ours, (case, task, name), _program(case, task), inputs)

        options = dict(timing.CUBLAS_ONLY if self._args.cublas_router else {})
        if self._args.profile:
            options["xla_enable_command_buffers_during_profiling"] = True
        self._programs = timing.compile_all(others, timing.CUBLAS_ONLY)
        self._programs |= timing.compile_all(ours, options)

    def _measure(self, candidates: dict[Any, Candidate]) -> dict[Any, timing.Timing]:
        return timing.measure(candidates, runs=self._args.runs, rounds=self._args.rounds)

    def _checked(self, case: Case, name: str, candidate: Candidate, operands: Any) -> Candidate:
        results = candidate.call(*candidate.args)
        candidate.wait(results)
        sample = self._programs[case, "sample"](operands)
        for result, expected in zip(results, sample, strict=False):
            actual = jax.numpy.from_dlpack(result) if name == SONIC else result
            actual, expected = np.float32(actual[-len(expected) :]), np.float32(expected)
            errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
            # SonicMoE rounds its logits to bfloat16, and so routes some tokens elsewhere.
            error = np.median(errors) if name == SONIC else np.sqrt(np.mean(errors**2))
            if not error < _TOLERANCES[name]:
                raise RuntimeError(f"{name} is wrong on {case.name}: relative error {error:.3g}")
        return candidate

    def _ours(self, case: Case, task: str, operands: Any) -> Candidate:
        candidate = Candidate(self._programs[case, task, OURS], (operands,))
        return self._checked(case, OURS, candidate, operands)

    def training(self) -> Iterator[str]:
        peers = [DENSE, OURS, *([SONIC] if moe_torch.has("sonicmoe") else [])]
        title = "TFLOP/s (speed relative to dense)"
        yield _head(title, "Case", "T", "H", "F", "E", "k", "Task", *peers, "te_jax saved, MiB")
        for case in self._cases:
            operands = self._programs[case, "operands"](self._key)
            dense = self._programs[case, "rows"](self._key), operands.params.experts
            for task in TASKS:
                candidates = {
                    DENSE: Candidate(self._programs[case, task, DENSE], dense),
                    OURS: self._ours(case, task, operands),
                }
                if SONIC in peers:
                    sonic = moe_torch.sonic_moe(case, task, operands)
                    candidates[SONIC] = self._checked(case, SONIC, sonic, operands)
                if moe_torch.has("torch"):
                    candidates["torch"] = moe_torch.batched_products(task, *dense)
                times = self._measure(candidates)
                # The two frameworks reach different cuBLAS kernels, and the better one is the bar.
                baselines = times[DENSE], times.get("torch", times[DENSE])
                times[DENSE] = min(baselines, key=lambda time: time.seconds)
                rates = [_teraflops(case, task, times[peer]) for peer in peers]
                for i, peer in enumerate(peers[1:], 1):
                    rates[i] += f" ({times[peer].speed_relative_to(times[DENSE]):.2f})"
                saved = moe_cases.saved_bytes(case, operands) if task == TRAINING else 0
                yield tables.row(*dataclasses.astuple(case), task, *rates, f"{saved / _MIB:.0f}")
                self._profile(f"{case.name}, {task}", candidates[OURS])

    def steps(self) -> Iterator[str]:
        title = "Forward and backward, relative to the speed in bfloat16"
        yield _head(title, "Case", "bfloat16, microseconds", *VARIANTS)
        for case in self._cases:
            operands = self._programs[case, "operands"](self._key)
            candidates = {OURS: self._ours(case, TRAINING, operands)}
            for name, variant in VARIANTS.items():
                inputs = self._programs[case, variant, "inputs"](operands)
                candidate = Candidate(self._programs[case, variant], inputs)
                kind = OURS_FP8 if variant.quantization else OURS
                candidates[name] = self._checked(case, kind, candidate, operands)
            times = self._measure(candidates)
            ratios = (f"{times[name].speed_relative_to(times[OURS]):.3f}" for name in VARIANTS)
            yield tables.row(case.name, f"{times[OURS].seconds * 1e6:.0f}", *ratios)
            for name in VARIANTS:
                self._profile(f"{case.name}, {name}", candidates[name])

    def stack(self) -> Iterator[str]:
        case, stack = self._typical_case(), self._programs["stack"](self._key)
        title = f"{moe_steps.LAYERS} layers of {case.name}, for each layer and microbatch"
        yield _head(title, "Case", "Step", "Microseconds", "Time, to unrolled", "Temporaries, MiB")
        candidates = {name: Candidate(self._programs[name], (stack,)) for name in STACKS}
        _check_sums(candidates[moe_steps.SUMMED_IN_PLACE], candidates[moe_steps.SUMMED_BY_XLA])
        times = self._measure(candidates)
        for name, (_, microbatches) in STACKS.items():
            calls = moe_steps.LAYERS * microbatches
            ratio = times[moe_steps.UNROLLED].speed_relative_to(times[name]) / microbatches
            memory = self._programs[name].memory_analysis().temp_size_in_bytes / _MIB
            figures = f"{times[name].seconds / calls * 1e6:.0f}", f"{ratio:.3f}", f"{memory:.0f}"
            yield tables.row(case.name, name, *figures)
            self._profile(name, candidates[name], calls)

    def decode(self) -> Iterator[str]:
        columns = "Case", "Tokens", "Experts used", "Microseconds a call", "TB/s of their weights"
        yield _head("Decode", *columns)
        for tokens, case in zip(_DECODE_TOKENS, self._decode_cases(), strict=True):
            operands = self._programs[case, "operands"](self._key)
            used = np.asarray(self._programs[case, "used"](operands)).mean()
            candidate = Candidate(self._programs[case, _DECODE, OURS], (operands,))
            seconds = self._measure({OURS: candidate})[OURS].seconds / _DECODE_STEPS
            rate = used * case.weights_per_expert * operands.x.dtype.itemsize / seconds / 1e12
            yield tables.row(
                case.name, tokens, f"{used:.1f}", f"{seconds * 1e6:.1f}", f"{rate:.3g}"
            )
            self._profile(f"{case.name}, decode of {tokens}", candidate, _DECODE_STEPS)

    def scaling(self) -> Iterator[str]:
        yield _head("Forward and backward", "Case", "T", "Milliseconds", "Temporaries, MiB")
        candidates = {
            case: self._ours(case, TRAINING, self._programs[case, "operands"](self._key))
            for case in self._scaling_cases()
        }
        figures = []
        for case, time in self._measure(candidates).items():
            memory = self._programs[case, TRAINING, OURS].memory_analysis().temp_size_in_bytes
            figures.append((time.seconds * 1e3, memory / _MIB))
            yield tables.row(case.name, case.tokens, *(f"{figure:.2f}" for figure in figures[-1]))
        growth = (f"{large / small:.2f}" for small, large in zip(*figures, strict=True))
        yield tables.row("growth", _SCALING, *growth)

    def fp8(self) -> Iterator[str]:
        title = "Forward, with weights quantised beforehand"
        yield _head(title, "Case", "bfloat16, TFLOP/s", "FP8, TFLOP/s", "Speed-up")
        for case in self._cases:
            operands = self._programs[case, "operands"](self._key)
            rounded = self._programs[case, "quantized"](operands)
            fp8 = Candidate(self._programs[case, OURS_FP8], (rounded,))
            fp8 = self._checked(case, OURS_FP8, fp8, operands)
            times = self._measure({OURS: self._ours(case, FORWARD, operands), OURS_FP8: fp8})
            rates = (_teraflops(case, FORWARD, times[name]) for name in (OURS, OURS_FP8))
            yield tables.row(
                case.name, *rates, f"{times[OURS_FP8].speed_relative_to(times[OURS]):.2f}"
            )
            self._profile(f"{case.name}, FP8", fp8)

    def separate_gate(self) -> Iterator[str]:
        columns = "Case", "Tokens", "Task", "Joined", "Separate", "Speed of the separate"
        yield _head("Microseconds a call, by the layout of wi", *columns)
        for case, task in self._gate_tasks():
            operands = self._programs[case, "operands"](self._key)
            inputs = {OURS: operands, OURS_SEPARATE: self._programs[case, "separated"](operands)}
            candidates = {
                name: Candidate(self._programs[case, task, name], (given,))
                for name, given in inputs.items()
            }
            if task == TRAINING:
                self._checked(case, OURS_SEPARATE, candidates[OURS_SEPARATE], operands)
            times, calls = self._measure(candidates), _DECODE_STEPS if task == _DECODE else 1
            figures = (f"{times[name].seconds / calls * 1e6:.1f}" for name in inputs)
            ratio = times[OURS_SEPARATE].speed_relative_to(times[OURS])
            yield tables.row(case.name, case.tokens // calls, task, *figures, f"{ratio:.3f}")
            self._profile(f"{case.name}, {task}, separate", candidates[OURS_SEPARATE], calls)

    def _profile(self, title: str, candidate: Candidate, layers: int = 1) -> None:
        if not self._args.profile:
            return
        self._profiles.append(_head(title, "Kernel", "Launches", "Microseconds"))
        self._profiles += (tables.row(*row) for row in timing.kernel_rows(candidate, layers))

    def profiles(self) -> Iterable[str]:
        return self._profiles


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, default=SUITES)
    add(
        "--cases",
        nargs="+",
        choices=list(CASES),
        default=list(CASES),
        help="all but stack's, decode's and scaling's",
    )
    add(
        "--shape",
        type=moe_cases.custom_case,
        metavar="T,H,F,E,k",
        help="your own layer, in place of every case",
    )
    timing.add_arguments(parser)
    add("--profile", action="store_true", help="also list te_jax's time kernel by kernel")
    add("--cublas_router", action="store_true", help="keep XLA from tuning the router's products")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> None:
    # Leaves GPU memory for torch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    args = parse_arguments(argv)
    if jax.default_backend() == "cpu" and args.shape is None:
        sys.exit("error: the cases are sized for a GPU; on a CPU, try --shape 512,128,64,8,2")
    timing.print_environment()
    benchmark = Benchmark(args)
    benchmark.prepare()
    for suite in [*args.suites, "profiles"]:
        for line in getattr(benchmark, suite)():
            print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
