"""Low-rank updates of the experts' matrices."""

import dataclasses
import math
from typing import Any

import jax

from te_jax._src.core import checks
from te_jax._src.experts.params import ExpertParams, is_pair


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoRA:
    """An update of rank r to each routed expert: `wi + alpha / r * wi_a @ wi_b`, and so for `wo`.

    Attributes:
      wi_a: [E, H, r].
      wi_b: [E, r, W], or a pair of [E, r, F] if `wi` is one.
      wo_a: [E, F, r].
      wo_b: [E, r, H].
      alpha: A constant, and no leaf of the pytree.
    """

    wi_a: Any
    wi_b: Any
    wo_a: Any
    wo_b: Any
    alpha: float = dataclasses.field(metadata={"static": True})

    @property
    def rank(self) -> int:
        return self.wi_a.shape[-1]


def as_alpha(alpha: Any) -> float:
    number = checks.as_number("alpha", alpha)
    if not 0 < number < math.inf:
        raise ValueError(f"alpha must be positive and finite; got {alpha}.")
    return number


def as_lora(lora: Any, params: ExpertParams) -> LoRA:
    """`lora` as arrays that fit `params`, which may have further leading dimensions."""
    if not isinstance(lora, LoRA):
        raise TypeError(f"lora must be a LoRA; got {type(lora).__name__}.")
    wi = tuple(params.wi) if is_pair(params.wi) else (params.wi,)
    wi_b = tuple(lora.wi_b) if is_pair(lora.wi_b) else (lora.wi_b,)
    if len(wi) != len(wi_b):
        raise ValueError("lora.wi_b and the experts' wi must both be (gate, up) pairs, or neither.")
    *leading, width, hidden = params.wo.shape
    *_, rank = (0, *checks.as_float("lora.wi_a", lora.wi_a).shape)
    checks.check_integer("lora's rank", rank, 1)

    def checked(name: str, value: Any, *shape: int) -> jax.Array:
        value, wanted = checks.as_float(f"lora.{name}", value), (*leading, *shape)
        if value.shape != wanted:
            raise ValueError(
                f"lora.{name} must have shape {list(wanted)}, to fit the experts at rank {rank}; "
                f"got {list(value.shape)}."
            )
        return value

    wi_a = checked("wi_a", lora.wi_a, hidden, rank)
    halves = tuple(checked("wi_b", half, rank, wi[0].shape[-1]) for half in wi_b)
    return LoRA(
        wi_a=wi_a,
        wi_b=halves if len(halves) == 2 else halves[0],
        wo_a=checked("wo_a", lora.wo_a, width, rank),
        wo_b=checked("wo_b", lora.wo_b, rank, hidden),
        alpha=as_alpha(lora.alpha),
    )
