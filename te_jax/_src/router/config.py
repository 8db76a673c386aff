"""The description of a router, and the sums from which its losses follow."""

import dataclasses
import math
import numbers
from typing import Any, Literal, NamedTuple

import jax

from te_jax._src.base.checks import MAX_TOP_K


def check_integer(name: str, value: Any, least: int, most: int | None = None) -> None:
    """Raises unless `value` is a static integer in [least, most]."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a static integer; got {value!r}.")
    if int(value) < least or (most is not None and int(value) > most):
        needed = f"at least {least}" if most is None else f"between {least} and {most:,}"
        raise ValueError(f"{name} must be {needed}; got {value}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """How logits become each token's experts and weights.

    Attributes:
        top_k: Experts a token.
        score: How logits become scores.
        normalize: Whether a token's chosen scores are divided by their sum.
        scale: Multiplies the weights, after normalising.
        num_groups: Splits the experts into this many consecutive groups.
        top_groups: A token chooses its experts from this many of its best groups.
        top_per_group: A group scores the sum of this many of its best experts.
    """

    top_k: int = 8
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    top_per_group: int = 2

    def __post_init__(self) -> None:
        check_integer("top_k", self.top_k, 1, MAX_TOP_K)
        check_integer("num_groups", self.num_groups, 1)
        check_integer("top_groups", self.top_groups, 1, self.num_groups)
        check_integer("top_per_group", self.top_per_group, 1)
        if self.score not in ("softmax", "sigmoid"):
            raise ValueError(f"score must be 'softmax' or 'sigmoid'; got {self.score!r}.")
        if not math.isfinite(self.scale) or self.scale == 0:
            raise ValueError(f"scale must be finite and not zero; got {self.scale}.")

    @property
    def limits_groups(self) -> bool:
        """Whether some groups are closed to each token."""
        return self.top_groups < self.num_groups


def check_router(router: RouterConfig, num_experts: int) -> None:
    """Raises unless `router` can choose among `num_experts` experts."""
    if not isinstance(router, RouterConfig):
        raise TypeError(f"router must be a RouterConfig; got {type(router).__name__}.")
    if router.top_k > num_experts:
        raise ValueError(f"top_k is {router.top_k}, but there are only {num_experts} experts.")
    group_size, rest = divmod(num_experts, router.num_groups)
    if rest:
        raise ValueError(f"num_groups ({router.num_groups}) must divide the {num_experts} experts.")
    if router.top_k > router.top_groups * group_size:
        raise ValueError(
            f"top_k is {router.top_k}, but top_groups={router.top_groups} groups of {group_size} "
            f"hold only {router.top_groups * group_size} experts."
        )
    if router.limits_groups and router.top_per_group > group_size:
        raise ValueError(
            f"top_per_group is {router.top_per_group}, but a group holds {group_size} experts."
        )


class RouterSums(NamedTuple):
    """Sums over real tokens. Unlike the losses, they add up across devices."""

    counts: jax.Array  # [E] int32
    probabilities: jax.Array  # [E] float32: scores, normalised over the experts
    squared_lse: jax.Array  # [] float32: the squared log-sum-exp of the logits
