"""The description of how a layer spreads over a mesh."""

import dataclasses
import math
import numbers
from typing import Any, Literal

from jax.sharding import PartitionSpec

from te_jax._src.core.checks import check_integer
from te_jax._src.core.meshes import Axes, axes_of

# No mesh axis can have both roles of one of these pairs.
_CONFLICTS = (
    ("data_axes", "axis"),
    ("fsdp_axes", "axis"),
    ("tensor_axes", "axis"),
    ("tensor_axes", "fsdp_axes"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertParallel:
    """How `moe` or `experts` spreads tokens and experts over the mesh of `jax.set_mesh`.

    Attributes:
      axis: The mesh axis that splits the experts, a tuple of them, or None. It splits the tokens
        too, unless they are replicated.
      data_axes: Further axes that split the tokens.
      fsdp_axes: Axes that split the H dimension of the experts' weights, which are gathered for
        use. They are usually among the data axes.
      tensor_axes: Axes that split the F dimension of the experts' weights, which stay split. One
        that also splits the tokens gives sequence parallelism.
      token_spec: How x's leading axes are split, which tracing cannot see on Auto axes. An axis
        that neither this nor x's type places splits the first dimension that it divides.
      replicated_tokens: Whether every rank of `axis` has all the tokens. They are then not
        exchanged, so the three attributes below have no effect.
      capacity_factor: A rank's experts have room for this many times the slots of its own tokens,
        rounded up. None is the worst case, which is the number of ranks.
      overflow: What a rank does with more slots than that: works them off in further "rounds", or
        "drop"s them, last (source rank, token, slot) first.
      chunks: Splits each rank's tokens, so that one chunk's exchange can overlap another's
        products. Each chunk has its own capacity.
    """

    axis: str | tuple[str, ...] | None = "ep"
    data_axes: tuple[str, ...] = ()
    fsdp_axes: tuple[str, ...] = ()
    tensor_axes: tuple[str, ...] = ()
    token_spec: PartitionSpec | None = None
    replicated_tokens: bool = False
    capacity_factor: float | None = 2.0
    overflow: Literal["rounds", "drop"] = "rounds"
    chunks: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str | None):
            object.__setattr__(self, "axis", _as_axes("axis", self.axis) or None)
        for name in "data_axes", "fsdp_axes", "tensor_axes":
            object.__setattr__(self, name, _as_axes(name, getattr(self, name)))
        for one, other in _CONFLICTS:
            if both := set(getattr(self, one)) & set(axes_of(getattr(self, other))):
                raise ValueError(f"{one} must differ from {other}, but both name {min(both)!r}.")
        if not isinstance(self.replicated_tokens, bool):
            raise TypeError(f"replicated_tokens must be a bool; got {self.replicated_tokens!r}.")
        self._check_token_spec()
        if (factor := self.capacity_factor) is not None:
            if not isinstance(factor, numbers.Real) or isinstance(factor, bool):
                raise TypeError(f"capacity_factor must be a number or None; got {factor!r}.")
            if not 0 < factor < math.inf:
                raise ValueError(f"capacity_factor must be positive and finite; got {factor}.")
        if self.overflow not in ("rounds", "drop"):
            raise ValueError(f'overflow must be "rounds" or "drop"; got {self.overflow!r}.')
        check_integer("chunks", self.chunks, 1)

    def _check_token_spec(self) -> None:
        if not isinstance(self.token_spec, PartitionSpec | None):
            raise TypeError(f"token_spec must be a PartitionSpec; got {self.token_spec!r}.")
        named = _as_axes("token_spec", sum(map(axes_of, self.token_spec or ()), ()))
        if self.replicated_tokens and (both := set(named) & set(self.expert_axes)):
            raise ValueError(
                f"token_spec splits the tokens over {min(both)!r}, but replicated_tokens says that "
                "every rank of that axis has them all."
            )

    @property
    def expert_axes(self) -> Axes:
        """`axis` as a tuple."""
        return axes_of(self.axis)

    @property
    def exchanges(self) -> bool:
        """Whether tokens travel to their experts."""
        return self.axis is not None and not self.replicated_tokens

    @property
    def token_axes(self) -> Axes:
        """The mesh axes that split the tokens."""
        named = sum(map(axes_of, self.token_spec or ()), ())
        return tuple(dict.fromkeys(named + self.data_axes + self.expert_axes * self.exchanges))


def check_parallel(parallel: Any, *, may_be_none: bool = True) -> None:
    if not (isinstance(parallel, ExpertParallel) or (parallel is None and may_be_none)):
        raise TypeError(f"parallel must be an ExpertParallel; got {type(parallel).__name__}.")


def _as_axes(name: str, value: Any) -> Axes:
    axes = (value,) if isinstance(value, str) else value
    if not isinstance(axes, tuple | list) or not all(isinstance(axis, str) for axis in axes):
        raise TypeError(f"{name} must be a tuple of mesh axis names; got {value!r}.")
    if len(set(axes)) < len(axes):
        raise ValueError(f"The axes of {name} must differ from each other; got {value!r}.")
    return tuple(axes)
