"""What the NNX and Linen layers share: their variables' names, values and sharding."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax.typing import DTypeLike

from te_jax._src.base.quantized import QuantizedWeights
from te_jax._src.ops.expert_parallel import ExpertParallel
from te_jax._src.ops.experts import ExpertParams
from te_jax._src.ops.moe import MoEConfig, MoEParams, init_moe

# The one variable that is state and not a parameter.
SELECTION_BIAS = "selection_bias"
DEFAULT_BIAS_RATE = 1e-3

_ROUTER_NAMES = ("router", "router_bias", SELECTION_BIAS, "shared_gate")
_EXPERT_NAMES = tuple(field.name for field in dataclasses.fields(ExpertParams))


def flatten(params: MoEParams) -> dict[str, Any]:
    """The leaves that are present, by variable name."""
    leaves = {name: getattr(params, name) for name in _ROUTER_NAMES}
    for prefix, experts in ("", params.experts), ("shared_", params.shared):
        leaves |= {prefix + name: getattr(experts, name, None) for name in _EXPERT_NAMES}
    if any(isinstance(leaf, QuantizedWeights) for leaf in leaves.values()):
        raise TypeError(
            "The Flax layers hold arrays, not QuantizedWeights. Pass load_moe a dtype, or call "
            "te_jax.moe with these params."
        )
    return {name: leaf for name, leaf in leaves.items() if leaf is not None}


def unflatten(leaves: Mapping[str, Any]) -> MoEParams:
    def experts(prefix: str) -> ExpertParams:
        fields: dict[str, Any] = {name: leaves.get(prefix + name) for name in _EXPERT_NAMES}
        return ExpertParams(**fields)

    others: dict[str, Any] = {name: leaves.get(name) for name in _ROUTER_NAMES}
    shared = experts("shared_") if "shared_wi" in leaves else None
    return MoEParams(experts=experts(""), shared=shared, **others)


@functools.cache
def variable_names(config: MoEConfig) -> tuple[str, ...]:
    return tuple(flatten(jax.eval_shape(lambda: init_moe(jax.random.key(0), config))))


@functools.partial(jax.jit, static_argnames=("name", "config", "dtype"))
def initial_value(key: jax.Array, name: str, config: MoEConfig, dtype: DTypeLike) -> jax.Array:
    """One leaf of `init_moe`. Under jit, the others are never computed."""
    value: jax.Array = flatten(init_moe(key, config, dtype=dtype))[name]
    return value


def mesh_axes(name: str, parallel: ExpertParallel | None) -> tuple[Any, ...] | None:
    """The mesh axes over which a variable's own are split, or None if it has no annotation."""
    if parallel is None:
        return None
    expert, hidden = parallel.axis, parallel.fsdp_axes or None
    by_name = {
        "wi": (expert, hidden, None),
        "wo": (expert, None, hidden),
        "bi": (expert, None),
        "bo": (expert, hidden),
    }
    return by_name.get(name)
