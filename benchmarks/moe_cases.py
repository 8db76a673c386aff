"""The layers that moe_layer.py times, their data, and the programs that run on it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import te_jax as te

FORWARD, TRAINING = "forward", "forward and backward"
_CHECKED_TOKENS = 32


@dataclasses.dataclass(frozen=True)
class Case:
    """A SwiGLU layer in bfloat16 with a softmax router."""

    name: str
    tokens: int
    hidden_size: int
    expert_size: int
    num_experts: int
    top_k: int

    @property
    def config(self) -> te.MoEConfig:
        return te.MoEConfig(
            num_experts=self.num_experts,
            hidden_size=self.hidden_size,
            expert_size=self.expert_size,
            router=te.RouterConfig(top_k=self.top_k),
        )

    @property
    def weights_per_expert(self) -> int:
        return 3 * self.hidden_size * self.expert_size

    def flops(self, task: str) -> int:
        return (2 if task == FORWARD else 6) * self.tokens * self.top_k * self.weights_per_expert


def custom_case(shape: str) -> Case:
    """From "T,H,F,E,k"."""
    return Case("custom", *map(int, shape.split(",")))


CASES = {
    case.name: case
    for case in (
        Case("fine_7b", 24576, 1536, 256, 128, 8),
        Case("qwen3_30b", 16384, 2048, 768, 128, 8),
        Case("olmoe", 16384, 2048, 1024, 64, 8),
        Case("mixtral", 8192, 4096, 14336, 8, 2),
        Case("qwen3_next", 16384, 2048, 512, 512, 10),
        Case("dsv3_rank", 16384, 7168, 2048, 8, 2),  # One of 32 ranks' experts and rows
    )
}


class Operands(NamedTuple):
    x: jax.Array  # [T, H]
    params: te.MoEParams
    dy: jax.Array  # [T, H]


class Balanced(NamedTuple):
    """The same number of rows for every expert, already in place."""

    x: jax.Array  # [E, T k / E, H]
    dy: jax.Array
    act: jax.Array  # [E, T k / E, F]
    dpre: jax.Array  # [E, T k / E, 2F]


def normals(key: jax.Array, *shapes: tuple[int, ...]) -> list[jax.Array]:
    keys = jax.random.split(key, len(shapes))
    return [jax.random.normal(k, s).astype(jnp.bfloat16) for k, s in zip(keys, shapes, strict=True)]


def make_operands(case: Case, key: jax.Array) -> Operands:
    x, dy = normals(jax.random.fold_in(key, 1), *[(case.tokens, case.hidden_size)] * 2)
    return Operands(x, te.init_moe(key, case.config, jnp.bfloat16), dy)


def quantized(operands: Operands) -> Operands:
    """The same with the experts' weights in FP8, which makes the layer run in FP8."""
    wi, wo = operands.params.experts.wi, operands.params.experts.wo
    experts = te.ExpertParams(te.quantize(wi, gated=True), te.quantize(wo))
    return operands._replace(params=dataclasses.replace(operands.params, experts=experts))


def separated(operands: Operands) -> Operands:
    """The same with the gate and up projections as two arrays."""
    experts = operands.params.experts
    experts = dataclasses.replace(experts, wi=tuple(jnp.split(experts.wi, 2, axis=-1)))
    return operands._replace(params=dataclasses.replace(operands.params, experts=experts))


def make_balanced(case: Case, key: jax.Array) -> Balanced:
    rows = case.num_experts, case.tokens * case.top_k // case.num_experts
    widths = case.hidden_size, case.hidden_size, case.expert_size, 2 * case.expert_size
    return Balanced(*normals(key, *((*rows, width) for width in widths)))


def dense(task: str, rows: Balanced, experts: te.ExpertParams) -> list[jax.Array]:
    """The experts' products alone, as batched matrix products."""
    products = [rows.x @ experts.wi, rows.act @ experts.wo]
    if task == TRAINING:
        products += [rows.dy @ experts.wo.mT, rows.dpre @ experts.wi.mT]
        products += [rows.act.mT @ rows.dy, rows.x.mT @ rows.dpre]
    return products


def _moe(case: Case, x: jax.Array, params: te.MoEParams) -> tuple[jax.Array, te.MoEStats]:
    config = dataclasses.replace(case.config, separate_gate=isinstance(params.experts.wi, tuple))
    return te.moe(x, params, config)


def _output(case: Case, x: jax.Array, params: te.MoEParams) -> jax.Array:
    return _moe(case, x, params)[0]


def run(function: Callable[..., jax.Array], task: str, operands: Operands) -> list[Any]:
    if task == FORWARD:
        return [function(operands.x, operands.params)]
    y, pull_back = jax.vjp(function, operands.x, operands.params)
    return [y, *pull_back(operands.dy)]


def layer(case: Case, task: str, operands: Operands) -> list[Any]:
    """The output and, in training, the gradients of x and of the parameters."""
    return run(functools.partial(_output, case), task, operands)


def plain_layer(case: Case, x: jax.Array, params: te.MoEParams) -> jax.Array:
    """Runs every expert on each token."""
    matrices = params.experts.wi, params.experts.wo
    wi, wo = (w.dequantize(x.dtype) if isinstance(w, te.QuantizedWeights) else w for w in matrices)
    logits = jnp.matmul(x, params.router, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(logits, where=logits >= jnp.sort(logits)[:, -case.top_k, None])
    gate, up = jnp.split(jnp.broadcast_to(x, (len(wi), *x.shape)) @ wi, 2, axis=-1)
    return (weights.T[..., None] * ((jax.nn.silu(gate) * up) @ wo)).sum(0)


def expected_sample(case: Case, operands: Operands) -> list[jax.Array]:
    """The last tokens' output and gradient, by `plain_layer`."""
    plain = functools.partial(plain_layer, case)
    x, dy = operands.x[-_CHECKED_TOKENS:], operands.dy[-_CHECKED_TOKENS:]
    return run(plain, TRAINING, Operands(x, operands.params, dy.astype(jnp.float32)))[:2]


def check_close(name: str, actual: Any, expected: Any, tolerance: float) -> None:
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error < tolerance:
        raise RuntimeError(f"{name} is wrong: relative error {error:.3g}")


def saved_bytes(case: Case, operands: Operands) -> int:
    """What the forward pass keeps for the backward pass, beside x and the parameters."""
    pull_back_of = lambda *inputs: jax.vjp(functools.partial(_output, case), *inputs)[1]  # noqa: E731
    jaxpr = jax.make_jaxpr(pull_back_of)(operands.x, operands.params).jaxpr
    kept = {id(v): v.aval for v in jaxpr.outvars if not any(v is given for given in jaxpr.invars)}
    return sum(aval.size * aval.dtype.itemsize for aval in kept.values())


def decode(case: Case, steps: int, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """Calls the layer `steps` times in a row, each on new tokens plus the previous output.

    Returns the last output, and how many experts each call used. New tokens choose new experts, so
    that the weights come from memory and not from cache.
    """
    y, used = 0, []
    for x in jnp.split(operands.x, steps):
        y, stats = _moe(case, x + y, operands.params)
        used.append(stats.counts)
    return y, jnp.count_nonzero(jnp.stack(used), axis=1)
