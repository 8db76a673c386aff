"""Meshes and their axes, as types show them."""

from collections.abc import Iterable
from typing import Any

import jax

Axes = tuple[str, ...]


def mesh_of(avals: Iterable[Any]) -> Any:
    """The context's abstract mesh, or else the arrays'. It is empty if there is neither."""
    context = jax.sharding.get_abstract_mesh()
    meshes = [context, *(aval.sharding.mesh for aval in avals)]
    return next((mesh for mesh in meshes if not mesh.empty), context)


def axes_of(entry: Any) -> Axes:
    """One entry of a PartitionSpec as a tuple."""
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)
