"""Times LoRA on the experts: one layer beside full training, and all of GPT-OSS-120B's layers.

The weights are random, the tokens bfloat16 and LoRA's factors float32.
"""

import argparse
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import te_jax as te
from benchmarks import moe_cases, tables, timing, training
from benchmarks.moe_cases import Case, Operands
from benchmarks.timing import Candidate
from examples import granite

FULL, LORA, LORA_MXFP4 = "Full training", "LoRA", "LoRA over MXFP4"
_GPT_OSS_120B = Case("gptoss_120b", 8192, 2880, 2880, 128, 4)
_GPT_OSS_120B_LAYERS = 36
_LAYER_RANK, _MODEL_RANK = 16, 8
_MEMORY_FRACTION = "0.95"  # The model takes 70 GiB.
_TOLERANCE = 0.03  # As for the layer without LoRA.

# One layer


def _trained_lora(case: Case, key: jax.Array) -> te.LoRA:
    """One that changes the weights by half of their size, so the check sees if it is left out."""
    lora = te.init_lora(key, case.config, _LAYER_RANK, alpha=_LAYER_RANK)

    def normal(index: int, like: jax.Array) -> jax.Array:
        deviation = 0.5 / _LAYER_RANK**0.5
        return deviation * jax.random.normal(jax.random.fold_in(key, index), like.shape)

    return dataclasses.replace(lora, wi_b=normal(2, lora.wi_b), wo_b=normal(3, lora.wo_b))


def _layer_inputs(case: Case) -> dict[str, tuple[Operands, te.LoRA | None]]:
    operands = moe_cases.make_operands(case, jax.random.key(0))
    lora = _trained_lora(case, jax.random.key(1))
    rounded = te.quantize_experts(operands.params, case.config, format="mxfp4")
    return {
        FULL: (operands, None),
        LORA: (operands, lora),
        LORA_MXFP4: (operands._replace(params=rounded), lora),
    }


def _layer_step(case: Case, operands: Operands, lora: te.LoRA | None) -> list[Any]:
    """The output, and the gradients of x and of what is trained."""
    if lora is None:
        return moe_cases.layer(case, moe_cases.TRAINING, operands)

    def output(x: jax.Array, lora: te.LoRA) -> jax.Array:
        return te.moe(x, operands.params, case.config, lora=lora)[0]

    y, pull_back = jax.vjp(output, operands.x, lora)
    return [y, *pull_back(operands.dy)]


def _expected_sample(case: Case, operands: Operands, lora: te.LoRA | None) -> list[jax.Array]:
    if lora is not None:
        merged = te.merge_lora(operands.params, lora, dtype=operands.x.dtype)
        operands = operands._replace(params=merged)
    return moe_cases.expected_sample(case, operands)


def layer_suite(args: argparse.Namespace) -> Iterator[str]:
    case = args.shape or moe_cases.CASES["qwen3_30b"]
    make = jax.jit(functools.partial(_layer_inputs, case)).lower()
    lowered: dict[Any, jax.stages.Lowered] = {"inputs": make}
    for name, given in make.out_info.items():
        lowered[name] = jax.jit(functools.partial(_layer_step, case)).lower(*given)
        lowered[name, "sample"] = jax.jit(functools.partial(_expected_sample, case)).lower(*given)
    programs = timing.compile_all(lowered, training.compiler_options(args.profile))

    inputs = programs["inputs"]()
    for name, given in inputs.items():
        sample = programs[name, "sample"](*given)
        for result, expected in zip(programs[name](*given), sample, strict=False):
            moe_cases.check_close(name, result[-len(expected) :], expected, _TOLERANCE)
    candidates = {name: Candidate(programs[name], given) for name, given in inputs.items()}
    times = timing.measure(candidates, runs=args.runs, rounds=args.rounds)

    yield f"\n## {case.name}, forward and backward, at rank {_LAYER_RANK}\n"
    yield tables.head("", "Microseconds", "Time relative to full training", "Temporaries, MiB")
    for name, time in times.items():
        ratio = 1 / time.speed_relative_to(times[FULL])
        memory = programs[name].memory_analysis().temp_size_in_bytes / 2**20
        yield tables.row(name, f"{time.seconds * 1e6:.0f}", f"{ratio:.3f}", f"{memory:.0f}")
    for name, candidate in candidates.items() if args.profile else ():
        yield from training.ranked_kernels(name, timing.kernel_times(candidate))


# A model's layers


def model_functions(case: Case, layers: int) -> tuple[Any, Any]:
    """`start()`, which gives a state, the frozen weights and x, and `step` of those three."""
    config = dataclasses.replace(
        case.config, activation="clamped_swiglu", use_expert_bias=True, use_router_bias=True
    )
    optimizer = optax.adam(1e-4)

    def rounded(key: jax.Array, like: jax.Array) -> te.QuantizedWeights:
        """An expert at a time, since the card has no room for a layer in 16 bits."""

        def expert(key: jax.Array) -> te.QuantizedWeights:
            values = jax.random.normal(key, like.shape[1:]) * like.shape[1] ** -0.5
            return te.quantize(values, format="mxfp4")

        return jax.lax.map(expert, jax.random.split(key, len(like)))

    def make_layer(key: jax.Array) -> tuple[te.MoEParams, te.LoRA]:
        params_key, wi_key, wo_key, lora_key = jax.random.split(key, 4)
        params = te.init_moe(params_key, config, jnp.bfloat16)
        wi, wo = rounded(wi_key, params.experts.wi), rounded(wo_key, params.experts.wo)
        experts = dataclasses.replace(params.experts, wi=wi, wo=wo)
        lora = te.init_lora(lora_key, config, _MODEL_RANK)
        return dataclasses.replace(params, experts=experts), lora

    @jax.jit
    def start() -> tuple[Any, te.MoEParams, jax.Array]:
        layers_key, x_key = jax.random.split(jax.random.key(0))
        frozen, lora = jax.lax.map(make_layer, jax.random.split(layers_key, layers))
        x = jax.random.normal(x_key, (case.tokens, case.hidden_size)).astype(jnp.bfloat16)
        return (lora, optimizer.init(lora)), frozen, x

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run_layer(x: jax.Array, layer: tuple[te.MoEParams, te.LoRA]) -> tuple[jax.Array, None]:
        normed = granite.rms_norm(x, jnp.ones((), x.dtype), 1e-5)
        return x + te.moe(normed, layer[0], config, lora=layer[1])[0], None

    def loss(lora: te.LoRA, frozen: te.MoEParams, x: jax.Array) -> jax.Array:
        y, _ = jax.lax.scan(run_layer, x, (frozen, lora))
        return jnp.mean(jnp.square(y.astype(jnp.float32) - x))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, frozen: te.MoEParams, x: jax.Array) -> tuple[Any, jax.Array]:
        lora, moments = state
        value, gradients = jax.value_and_grad(loss)(lora, frozen, x)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(lora, updates), moments), value

    return start, step


def model_suite(args: argparse.Namespace) -> Iterator[str]:
    case = args.shape or _GPT_OSS_120B
    case = dataclasses.replace(case, tokens=args.tokens or case.tokens)
    start, step = model_functions(case, args.layers)
    lowered = {"start": start.lower()}
    lowered["step"] = step.lower(*lowered["start"].out_info)
    programs = timing.compile_all(lowered, training.compiler_options(args.profile))
    state, frozen, x = programs["start"]()
    losses = []

    def take_step() -> None:
        nonlocal state
        state, loss = programs["step"](state, frozen, x)
        losses.append(loss)

    candidate = Candidate(take_step, wait=lambda _: jax.block_until_ready(state))
    candidate.burst(1)
    seconds = timing.Timing(tuple(candidate.burst(args.steps) for _ in range(args.runs))).seconds

    title = f"{args.layers} layers of {case.name} in MXFP4, recomputed"
    yield f"\n## {title}, with Adam at rank {_MODEL_RANK}\n"
    yield tables.head("Tokens a step", "ms a step", "Tokens/s", "Frozen GiB", "Peak GiB", "Loss")
    yield tables.row(
        case.tokens,
        f"{seconds * 1e3:.1f}",
        f"{case.tokens / seconds:,.0f}",
        f"{sum(leaf.nbytes for leaf in jax.tree.leaves(frozen)) / 2**30:.1f}",
        f"{training.peak_bytes() / 2**30:.1f}",
        f"{losses[0]:.4f} to {losses[-1]:.4f}",
    )
    if args.profile:
        yield from training.ranked_kernels(title, timing.kernel_times(candidate))


# The command line

# In this order, since the process has one peak memory and the model's is the greater.
SUITES = {"layer": layer_suite, "model": model_suite}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    add(
        "--shape",
        type=moe_cases.custom_case,
        metavar="T,H,F,E,k",
        help="your own layer, for both suites",
    )
    add("--layers", type=timing.positive, default=_GPT_OSS_120B_LAYERS, help="of the model")
    add(
        "--tokens",
        type=timing.positive,
        help=f"in a step of the model (default: {_GPT_OSS_120B.tokens})",
    )
    timing.add_arguments(parser)
    add("--steps", type=timing.positive, default=3, help="of the model in a run")
    add("--profile", action="store_true", help="also list the time on a GPU kernel by kernel")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", _MEMORY_FRACTION)
    args = parse_arguments(argv)
    if jax.default_backend() == "cpu" and args.shape is None:
        sys.exit("error: the shapes are sized for a GPU; on a CPU, try --shape 256,128,64,8,2")
    timing.print_environment()
    for name, suite in SUITES.items():
        for line in suite(args) if name in args.suites else ():
            print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
