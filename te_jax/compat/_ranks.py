"""Runs per-rank code on the global arrays that TransformerEngine's functions take."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from te_jax._src.core import versions
from te_jax.compat.sharding import global_mesh_resource


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The ranks of a mesh that hold different tokens, in the order of `axes`."""

    mesh: Mesh | AbstractMesh
    data_axes: tuple[str, ...]
    ep_axis: str

    def __post_init__(self) -> None:
        if self.mesh.empty:
            raise ValueError("No mesh is set; enter `with jax.set_mesh(mesh):` or `with mesh:`.")
        for axis in self.axes:
            if axis not in self.mesh.axis_names:
                raise ValueError(f"{axis!r} is not among the mesh's axes {self.mesh.axis_names}.")

    @classmethod
    def along(cls, data_axes: tuple[str, ...], ep_axis: str) -> "Ranks":
        """On the mesh of `with mesh:` or of `jax.set_mesh`."""
        mesh = versions.context_manager_mesh()
        return cls(jax.sharding.get_abstract_mesh() if mesh.empty else mesh, data_axes, ep_axis)

    @classmethod
    def of_resource(cls) -> "Ranks":
        """Along the MeshResource's ep axis and at most one other: dp, or else fsdp."""
        resource = global_mesh_resource()
        if resource.ep_resource is None:
            raise ValueError("The MeshResource has no ep_resource; set it to the experts' axis.")
        named = tuple(axis for axis in (resource.dp_resource, resource.fsdp_resource) if axis)
        ranks = cls.along(named, resource.ep_resource)
        split = tuple(axis for axis in named if ranks.mesh.shape[axis] > 1)
        return dataclasses.replace(ranks, data_axes=(split or named)[:1])

    @property
    def axes(self) -> tuple[str, ...]:
        return (*self.data_axes, self.ep_axis)

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def ep_size(self) -> int:
        return self.mesh.shape[self.ep_axis]

    def as_current(self) -> AbstractContextManager[Any]:
        """Shows the mesh to te_jax, which does not read that of `with mesh:`."""
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)

    def tokens_per_rank(self, name: str, array: jax.Array) -> int:
        """Each rank's share of the tokens in `array` [...,width]."""
        if array.ndim < 2 or array.shape[0] % self.count:
            raise ValueError(
                f"{name} must have two or more axes, the first a multiple of the {self.count} "
                f"ranks; got {list(array.shape)}."
            )
        return math.prod(array.shape[:-1]) // self.count

    def place(self, array: jax.Array, spec: PartitionSpec | None = None) -> jax.Array:
        """Shards `array` by `spec`; by default, splits its leading axis among the ranks."""
        sharding = NamedSharding(self.mesh, PartitionSpec(self.axes) if spec is None else spec)
        if AxisType.Explicit in self.mesh.axis_types:
            return jax.sharding.reshard(array, sharding)
        return jax.lax.with_sharding_constraint(array, sharding)

    def map(self, function: Callable[..., Any], *arrays: jax.Array) -> Any:
        """Calls `function` on each rank's slice of the arrays, and joins the results."""
        split = PartitionSpec(self.axes)
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=split, out_specs=split)
        return mapped(*map(self.place, arrays))
