"""How `ExpertParallel` splits the experts' parameters, and what a device makes of its part."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from te_jax._src.core.derivatives import collective
from te_jax._src.core.meshes import Axes, device_count
from te_jax._src.ep.delivery import experts_per_rank
from te_jax._src.experts.activations import Own
from te_jax._src.experts.params import ExpertParams, is_pair
from te_jax._src.experts.prepared import Prepared
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.blocks import BLOCK
from te_jax._src.formats.four_bit import GROUP
from te_jax._src.formats.quantized import QuantizedWeights, is_four_bit, is_quantized
from te_jax._src.formats.transposed import Transposed
from te_jax._src.layer.parallel import ExpertParallel
from te_jax._src.layer.placement import Placement
from te_jax._src.layer.shares import on_first

# The last dimensions of each parameter. A routed expert's come after E.
_DIMENSIONS = {"wi": "HF", "wo": "FH", "bi": "F", "bo": "H"}
_DIMENSIONS |= {"wi_a": "Hr", "wi_b": "rF", "wo_a": "Fr", "wo_b": "rH"}


def axes_by_dimension(dims: str, parallel: ExpertParallel) -> tuple[Any, ...]:
    """The entries of a PartitionSpec for dimensions that are E, H, F, or any other letter."""
    axes = {"E": parallel.axis, "H": parallel.fsdp_axes, "F": parallel.tensor_axes}
    return tuple(axes.get(letter) or None for letter in dims)


def stored_dimensions(dims: str, weights: QuantizedWeights) -> str:
    """The letters of the leaves. H stays whole, as blocks need not divide as it does."""
    if weights.format == "fp8":
        dims = dims[:-2] + dims[-1] + dims[-2]
    return dims.replace("H", "_")


def expert_specs(params: Any, parallel: ExpertParallel, *, is_routed: bool) -> Any:
    """A PartitionSpec for each array. Further leading dimensions, such as layers, stay whole."""

    def specs(name: str, part: Any) -> Any:
        dims = _DIMENSIONS[name]
        if isinstance(part, QuantizedWeights):
            dims = stored_dimensions(dims, part)
        elif isinstance(part, Transposed):
            dims = "_".join(dims).replace("H", "_")
        entries = axes_by_dimension("E" * is_routed + dims, parallel)
        return jax.tree.map(lambda leaf: P(*[None] * (leaf.ndim - len(entries)), *entries), part)

    return _map_parts(specs, params)


def check_mesh(mesh: AbstractMesh, parallel: ExpertParallel, mapped: Axes = ()) -> None:
    """Checks that the axes which `parallel` names are there, and free."""
    if mesh.empty:
        raise ValueError("parallel needs a mesh: call or jit the layer under jax.set_mesh(mesh).")
    roles = parallel.token_axes, parallel.expert_axes, parallel.fsdp_axes, parallel.tensor_axes
    for axis in sum(roles, ()):
        if axis not in mesh.axis_names:
            raise ValueError(
                f"parallel names the axis {axis!r}, but the mesh has only {list(mesh.axis_names)}."
            )
        if axis in mesh.manual_axes:
            raise ValueError(
                f"parallel names the axis {axis!r} of an enclosing shard_map. Make the call "
                "outside it, or use te_jax.ep.dispatch and combine inside."
            )
        if axis in mapped:
            raise ValueError(
                f"parallel names the axis {axis!r}, which splits the batch of an enclosing vmap. "
                "Leave it out of parallel."
            )


def check_sizes(params: ExpertParams, mesh: AbstractMesh, parallel: ExpertParallel) -> None:
    """Checks that the mesh divides E, H and F of the routed experts, or H and F of a shared one."""
    *experts, width, hidden = params.wo.shape
    if experts:
        experts_per_rank(experts[0], device_count(mesh, parallel.expert_axes), parallel.axis)
    for what, size, axes in (
        ("hidden_size", hidden, parallel.fsdp_axes),
        ("expert_size" if experts else "shared_expert_size", width, parallel.tensor_axes),
    ):
        if size % (devices := device_count(mesh, axes)):
            raise ValueError(
                f"{what} must be a multiple of the {devices} devices on the axes {list(axes)}; "
                f"got {size}."
            )
    devices = device_count(mesh, parallel.tensor_axes)
    if is_four_bit(params.wo) and width % (devices * GROUP):
        raise ValueError(
            f"In {params.wo.format}, each of the {devices} devices of tensor_axes needs whole "
            f"groups of {GROUP}, so the experts' width must be a multiple of {devices * GROUP}; "
            f"got {width}."
        )
    has_halves = not is_pair(params.wi) and params.wi.shape[-1] != width
    if has_halves and devices > 1:
        raise ValueError(
            "tensor_axes needs wi as a (gate, up) pair, since a split of the joined array would "
            "part each gate column from its up column. Use separate_gate=True."
        )


def check_tensor_split(params: ExpertParams, spec: ExpertsSpec, devices: int) -> None:
    """Checks that `devices` parts of F can each be computed alone, and as the whole would be."""
    if devices == 1:
        return
    if isinstance(spec.activation, Own):
        raise ValueError(
            "tensor_axes refuses a function as the activation, which may need the whole row. "
            "Use a named activation or a SwiGLU."
        )
    *experts, width, _ = params.wo.shape
    parts = jax.tree.leaves(params, is_leaf=is_quantized)
    is_fp8 = any(is_quantized(part) and not is_four_bit(part) for part in parts)
    has_blocks = is_fp8 or (experts and spec.recipe.weights)
    if has_blocks and width % (devices * BLOCK):
        raise ValueError(
            f"In FP8, each of the {devices} devices of tensor_axes needs whole blocks of {BLOCK}, "
            f"so the experts' width must be a multiple of {devices * BLOCK}; got {width}."
        )


def for_use(
    params: Any,
    dtype: Any,
    parallel: ExpertParallel,
    placement: Placement,
    *,
    is_routed: bool,
) -> Any:
    """A device's part of the experts, or of their LoRA, with all of H: narrower experts."""

    def gather(dim: int, array: jax.Array) -> jax.Array:
        for axis in reversed(parallel.fsdp_axes):
            # Devices that hold the same tokens compute the same gradient, so it is cut, not summed.
            to = "varying" if axis in placement.even + placement.uneven else "invarying"
            array = jax.lax.all_gather(array, axis, axis=dim, tiled=True, to=to)
        return array

    def usable(name: str, part: Any) -> Any:
        if is_quantized(part):
            devices = jax.lax.axis_size(placement.tensor) if name == "wo" else 1
            return dataclasses.replace(part, _k=part.shape[-2] // devices)
        if name == "bo":
            part = on_first(placement.tensor, part)
        if not parallel.fsdp_axes or "H" not in _DIMENSIONS[name]:
            return part
        whole = functools.partial(gather, is_routed + _DIMENSIONS[name].index("H"))
        trained = collective(whole, part)
        # Only the cast values travel. The other gather is never run, but its transpose is.
        value = whole(jax.lax.stop_gradient(part).astype(dtype))
        if is_routed:
            return Prepared(value, trained, part.dtype)
        return jax.jit(_standing_for, inline=True)(value.astype(part.dtype), trained)

    return _map_parts(usable, params)


@jax.custom_jvp
def _standing_for(value: jax.Array, trained: jax.Array) -> jax.Array:
    """`value`, with the derivative of `trained`."""
    return value


_standing_for.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _map_parts(function: Callable[[str, Any], Any], params: Any) -> Any:
    """Applies `function(the field's name, part)` to each array or `QuantizedWeights`."""
    return jax.tree.map_with_path(
        lambda path, part: function(path[0].name, part),
        params,
        is_leaf=lambda node: isinstance(node, QuantizedWeights | Transposed),
    )
