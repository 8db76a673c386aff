"""How the Flax layers' variables are annotated, and put on a mesh."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from te_jax._src.core.meshes import axes_of
from te_jax._src.formats.quantized import is_quantized
from te_jax._src.layer.flax_variables import joined_name
from te_jax._src.layer.parallel import ExpertParallel
from te_jax._src.layer.splits import axes_by_dimension, stored_dimensions

LogicalAxes = Mapping[str, str | None]
# An entry for each of a variable's dimensions, as in a PartitionSpec. Empty for no annotation.
Names = tuple[Any, ...]

_LETTERS = {"experts": "E", "hidden": "H", "width": "F"}
_KEYS = tuple(_LETTERS)
_DIMENSIONS: dict[str, Names] = {
    "router": ("hidden", None),
    "wi": ("experts", "hidden", "width"),
    "wo": ("experts", "width", "hidden"),
    "bi": ("experts", "width"),
    "bo": ("experts", "hidden"),
    "wi_a": ("experts", "hidden", None),
    "wi_b": ("experts", None, "width"),
    "wo_a": ("experts", "width", None),
    "wo_b": ("experts", None, "hidden"),
    "shared_wi": ("hidden", "width"),
    "shared_wo": ("width", "hidden"),
    "shared_bi": ("width",),
    "shared_bo": ("hidden",),
    "shared_gate": ("hidden",),
}


def check_logical_axes(logical_axes: Any, parallel: ExpertParallel | None) -> None:
    if logical_axes is None:
        return
    if not isinstance(logical_axes, Mapping):
        raise TypeError(
            f"logical_axes must be a dict with keys among {list(_KEYS)}; got {logical_axes!r}."
        )
    if unknown := [key for key in logical_axes if key not in _KEYS]:
        raise ValueError(f"logical_axes has the unknown keys {unknown}; it takes {list(_KEYS)}.")
    names = [name for name in logical_axes.values() if name is not None]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"logical_axes must give each key one name, or None; got {names}.")
    if len(set(names)) < len(names):
        raise ValueError(f"logical_axes must give each key a different name; got {names}.")
    if parallel and parallel.axis and logical_axes.get("experts") is None:
        raise ValueError(
            'With parallel, logical_axes must name "experts", or every device would hold them all.'
        )


def logical_names(name: str, logical_axes: LogicalAxes) -> Names:
    return tuple(map(logical_axes.get, _DIMENSIONS.get(joined_name(name), ())))


def mesh_axes(name: str, parallel: ExpertParallel | None) -> Names:
    """The mesh axes over which `parallel` splits a variable."""
    if parallel is None or name in ("router", "shared_gate"):
        return ()
    letters = "".join(_LETTERS.get(key, "_") for key in _DIMENSIONS.get(joined_name(name), ()))
    axes = axes_by_dimension(letters, parallel)
    return axes if any(axes) else ()


def as_stored(name: str, names: Names, value: Any) -> Names:
    """A variable's `names`, for the leaves of its `value` if that is quantised."""
    if not (names and is_quantized(value)):
        return names
    letters = "".join(_LETTERS[key] for key in _DIMENSIONS[joined_name(name)])
    return tuple(map(dict(zip(letters, names, strict=True)).get, stored_dimensions(letters, value)))


def check_split(name: str, names: Names, axes: Names, parallel: ExpertParallel | None) -> None:
    """Refuses rules that turn a variable's `names` into `axes` that leave its experts together."""
    if (
        parallel
        and _is_routed(name)
        and set(parallel.expert_axes) - set(axes_of(axes[0] if axes else None))
    ):
        raise ValueError(
            f"parallel splits the experts over {parallel.axis!r}, but the logical axis rules turn "
            f"{name}'s axes {names} into {axes}. Put the rule ({names[0]!r}, {parallel.axis!r}) "
            "ahead of any other for that mesh axis, or give logical_axes the rules' own names."
        )


def _is_routed(name: str) -> bool:
    return "experts" in _DIMENSIONS.get(joined_name(name), ())


def on_mesh(value: Any, axes: Names, parallel: ExpertParallel | None) -> Any:
    """Puts a variable on the current mesh, if there is one, split over `axes`.

    Orbax would pin one that is left on a single device to it, and no step could then use it.
    """
    if is_quantized(value):
        return jax.tree.map(lambda leaf: on_mesh(leaf, axes, parallel), value)
    mesh = jax.sharding.get_abstract_mesh()
    axes = axes if any(axes) else ()
    is_placed = not jax.typeof(value).sharding.mesh.empty
    # Without `parallel`, arrays on the host may be meant for shardings that we do not know.
    stays_on_host = isinstance(value, np.ndarray) and parallel is None
    if mesh.empty or (not axes and (is_placed or stays_on_host or mesh.manual_axes)):
        return value

    def spec(usable: Sequence[str]) -> PartitionSpec:
        entries = [tuple(a for a in axes_of(entry) if a in usable) or None for entry in axes]
        stacked_layers = [None] * (value.ndim - len(axes)) if axes else []
        return PartitionSpec(*stacked_layers, *entries)

    # Where even a new array is traced, the mesh may be an abstract one, without devices.
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (value, jax.lax.iota(jnp.int32, 1)))
    if not is_traced and not mesh.manual_axes:
        return jax.device_put(value, spec(mesh.axis_names))
    if mesh.explicit_axes:
        value = jax.reshard(value, spec(mesh.explicit_axes))
    if mesh.auto_axes:
        # Under an eager vmap, only jit can bring an array onto the mesh.
        constrain = jax.jit(jax.lax.with_sharding_constraint, static_argnums=1)
        value = constrain(value, spec(mesh.auto_axes))
    return value
