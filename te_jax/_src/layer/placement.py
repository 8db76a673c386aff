"""Which mesh axes split one call's tokens, and which hold terms of its result."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh

from te_jax._src.core.meshes import Axes, axes_of, device_count
from te_jax._src.layer.parallel import ExpertParallel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """The part that each mesh axis plays in one call. The default is a single device.

    Attributes:
      by_dimension: The axes that split each leading dimension of x.
      uneven: Axes that should split the tokens but divide no dimension. After the router, their
        devices pad the tokens and take a share each.
      tensor: Axes that split F.
      replicas: Axes that split the experts, and whose ranks have the same tokens.
      mapped: Axes that split the batch of an enclosing `vmap`.
      sums_in_order: Whether the terms of y are added in an order that no shape changes.
      remarks: What `explain` says of weights that are gathered and work that is repeated.
    """

    by_dimension: tuple[Axes, ...] = ()
    uneven: Axes = ()
    tensor: Axes = ()
    replicas: Axes = ()
    mapped: Axes = ()
    sums_in_order: bool = False
    remarks: tuple[str, ...] = ()

    @property
    def even(self) -> Axes:
        return sum(self.by_dimension, ())

    @property
    def sequence(self) -> Axes:
        """The axes that split both F and the tokens."""
        return tuple(axis for axis in self.tensor if axis in self.even)

    @property
    def summed(self) -> Axes:
        """The axes whose devices have the same tokens, and a term of their results each."""
        return tuple(axis for axis in self.replicas + self.tensor if axis not in self.even)


def place_tokens(
    x: jax.Array, mesh: AbstractMesh, parallel: ExpertParallel | None, mapped: Axes
) -> Placement:
    """Leaves x split as it is, and has each further axis split the first dimension that it can."""
    replicas = parallel.expert_axes if parallel and parallel.replicated_tokens else ()
    tensor = parallel.tensor_axes if parallel else ()
    named = [axes_of(entry) for entry in (parallel and parallel.token_spec) or ()]
    if any(named[x.ndim - 1 :]):
        raise ValueError(
            f"token_spec must split only x's leading axes, but x has shape {list(x.shape)} and "
            f"token_spec is {jax.P(*named)}."
        )
    wanted, unseen = parallel.token_axes if parallel else mesh.auto_axes, set(mesh.auto_axes)
    entries: list[Axes] = [()] * (x.ndim - 1)

    def split(axis: str, dims: Sequence[int]) -> None:
        for dim in dims:
            is_free = axis not in sum(entries, replicas + mapped)
            if is_free and x.shape[dim] % device_count(mesh, (*entries[dim], axis)) == 0:
                # An Auto axis may split x already, presumably in the order of `token_axes`.
                later = wanted[wanted.index(axis) :] if axis in set(wanted) & unseen else ()
                at = next((i for i, a in enumerate(entries[dim]) if a in later), len(entries[dim]))
                entries[dim] = (*entries[dim][:at], axis, *entries[dim][at:])

    for spec in named, jax.typeof(x).sharding.spec.partitions[:-1]:
        for dim, entry in enumerate(spec):
            for axis in axes_of(entry):
                split(axis, [dim])
    for axis in wanted:
        split(axis, range(len(entries)))
    uneven = tuple(axis for axis in wanted if axis not in sum(entries, tensor)) if parallel else ()
    return Placement(
        by_dimension=tuple(entries), uneven=uneven, tensor=tensor, replicas=replicas, mapped=mapped
    )


def remarks(
    placement: Placement, mesh: AbstractMesh, parallel: ExpertParallel | None, weights: Any
) -> Iterator[str]:
    """`weights` has the explicit axes over which any of the experts' arrays must be gathered."""

    def spanning(axes: Any) -> list[str]:
        return [axis for axis in mesh.axis_names if axis in axes and mesh.shape[axis] > 1]

    if gathered := spanning(weights):
        yield (
            f"gathers the experts' weights over {gathered}: name those axes in ExpertParallel's "
            "axis, tensor_axes or fsdp_axes, and shard the weights as te_jax.param_specs says"
        )
    if not parallel and (unseen := spanning(set(mesh.auto_axes) - set(placement.mapped))):
        yield (
            f"gathers any of the experts' weights that the Auto axes {unseen} split: "
            "to keep them split, pass parallel="
        )
    busy = placement.even + placement.uneven + placement.summed + placement.mapped
    if idle := spanning(set(mesh.explicit_axes + mesh.auto_axes) - set(busy)):
        yield (
            f"repeats the same work on every device of {idle}: name those axes in "
            "ExpertParallel's data_axes or tensor_axes"
        )
    if uneven := spanning(placement.uneven):
        yield (
            f"repeats the router and gathers y over {uneven}, which divide none of x's leading "
            "axes: pad x and mask it, or use replicated_tokens for a few tokens"
        )
