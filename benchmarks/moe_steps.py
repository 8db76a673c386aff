"""The ways of writing a training step that moe_layer.py compares with a plain bfloat16 one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import te_jax as te
from benchmarks import moe_cases
from benchmarks.moe_cases import Case, Operands

LAYERS = 4
MICROBATCHES = 4


@dataclasses.dataclass(frozen=True)
class Variant:
    """One layer, forward and backward."""

    dtype: Any = jnp.bfloat16  # Of the parameters
    quantization: str | None = None
    is_prepared: bool = False
    parallel: te.ExpertParallel | None = None

    def config(self, case: Case) -> te.MoEConfig:
        return dataclasses.replace(case.config, quantization=self.quantization)

    def inputs(self, case: Case, operands: Operands) -> tuple[Operands, Any]:
        """What `step` takes after the case. This is not timed."""
        params = jax.tree.map(lambda array: array.astype(self.dtype), operands.params)
        ready = te.prepare(params, self.config(case), jnp.bfloat16) if self.is_prepared else None
        return operands._replace(params=params), ready

    def step(self, case: Case, operands: Operands, ready: Any) -> list[Any]:
        def output(x: jax.Array, params: te.MoEParams) -> jax.Array:
            return te.moe(x, params, self.config(case), prepared=ready, parallel=self.parallel)[0]

        return moe_cases.run(output, moe_cases.TRAINING, operands)

    def mesh(self) -> jax.sharding.Mesh | None:
        auto = jax.sharding.AxisType.Auto
        return self.parallel and jax.make_mesh((1,), (self.parallel.axis,), (auto,))


VARIANTS = {
    "float32 parameters": Variant(jnp.float32),
    "float32, prepared": Variant(jnp.float32, is_prepared=True),
    "FP8": Variant(quantization="fp8"),
    "FP8, prepared": Variant(quantization="fp8", is_prepared=True),
    "`parallel=` on one rank": Variant(parallel=te.ExpertParallel()),
}


class Stack(NamedTuple):
    """Layers that each add to their input, and a step's tokens."""

    apart: list[te.MoEParams]
    stacked: te.MoEParams
    batch: tuple[jax.Array, jax.Array]  # x and the last output's gradient, [T, H]
    microbatches: tuple[jax.Array, jax.Array]  # [MICROBATCHES, T, H]


def make_stack(case: Case, key: jax.Array) -> Stack:
    keys = jax.random.split(key, LAYERS)
    stacked = jax.lax.map(lambda key: te.init_moe(key, case.config, jnp.bfloat16), keys)
    apart = [jax.tree.map(lambda array, i=i: array[i], stacked) for i in range(LAYERS)]
    x, dy = moe_cases.normals(key, *[(MICROBATCHES, case.tokens, case.hidden_size)] * 2)
    return Stack(apart, stacked, (x[0], dy[0]), (x, dy))


def _block(case: Case, x: jax.Array, own: tuple[te.MoEParams, Any]) -> tuple[jax.Array, None]:
    return x + te.moe(x, own[0], case.config, totals=own[1])[0], None


def _loss(case: Case, layers: Any, totals: Any, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    x, dy = batch
    if isinstance(layers, list):
        for params in layers:
            x, _ = _block(case, x, (params, None))
    else:
        x, _ = jax.lax.scan(functools.partial(_block, case), x, (layers, totals))
    return jnp.sum(x * dy, dtype=jnp.float32)


def _one_step(case: Case, layers: Any, batch: tuple[jax.Array, jax.Array]) -> Any:
    x, dy = batch
    return jax.value_and_grad(lambda layers, x: _loss(case, layers, None, (x, dy)), (0, 1))(
        layers, x
    )


def _summed(case: Case, stack: Stack, in_place: bool) -> tuple[jax.Array, te.MoEParams]:
    def loss(layers: te.MoEParams, totals: te.MoEParams, batch: Any) -> jax.Array:
        return _loss(case, layers, totals if in_place else None, batch)

    return te.accumulate_gradients(loss, stack.stacked, stack.microbatches)


UNROLLED = "One step, unrolled"
SUMMED_BY_XLA = "Microbatches under `scan`, summed by XLA"
SUMMED_IN_PLACE = "Microbatches under `scan`, summed in place"

# Each program, and the microbatches in it.
STACKS: dict[str, tuple[Callable[[Case, Stack], Any], int]] = {
    UNROLLED: (lambda case, stack: _one_step(case, stack.apart, stack.batch), 1),
    "One step under `scan`": (lambda case, stack: _one_step(case, stack.stacked, stack.batch), 1),
    SUMMED_BY_XLA: (functools.partial(_summed, in_place=False), MICROBATCHES),
    SUMMED_IN_PLACE: (functools.partial(_summed, in_place=True), MICROBATCHES),
}
