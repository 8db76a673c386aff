"""The description of a router."""

import dataclasses
from typing import Any

import numpy as np

from te_jax._src.core.checks import MAX_TOP_K, as_bool, as_number, check_integer
from te_jax._src.router.scores import SCORES


class _NotGiven:
    def __repr__(self) -> str:
        return "<True, unless top_k is 1>"


_NOT_GIVEN: Any = _NotGiven()


@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """How logits become each token's experts and weights.

    Attributes:
        top_k: Experts per token.
        score: How logits become scores: "softmax", "sigmoid" or "sqrtsoftplus".
        normalize: Whether a token's chosen scores are divided by their sum. By default they
          are, but with `top_k=1` it must be given.
        scale: Multiplies the weights, after normalising.
        num_groups: Splits the experts into this many consecutive groups.
        top_groups: A token chooses its experts from this many of its best groups.
        top_per_group: A group scores the sum of this many of its best experts.
    """

    top_k: int = 8
    score: str = "softmax"
    normalize: bool = _NOT_GIVEN
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    top_per_group: int = 2

    def __post_init__(self) -> None:
        check_integer("top_k", self.top_k, 1, MAX_TOP_K)
        check_integer("num_groups", self.num_groups, 1)
        check_integer("top_groups", self.top_groups, 1, self.num_groups)
        check_integer("top_per_group", self.top_per_group, 1)
        if self.score not in list(SCORES):
            raise ValueError(f"score must be one of {', '.join(SCORES)}; got {self.score!r}.")
        if self.normalize is _NOT_GIVEN and self.top_k == 1:
            raise ValueError(
                "With top_k=1, give normalize. With normalize=False the weight is the chosen "
                "expert's score, through which the router learns. With normalize=True every weight "
                "is the same, so the layer's output gives the router no gradient."
            )
        scale = as_number("scale", self.scale)
        limits = np.finfo(np.float32)
        if not float(limits.tiny) <= abs(scale) <= float(limits.max):
            raise ValueError(f"scale must be finite and not zero in float32; got {scale}.")
        # Plain Python values keep the configuration hashable.
        object.__setattr__(self, "scale", scale)
        object.__setattr__(self, "normalize", as_bool("normalize", self.normalize))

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
