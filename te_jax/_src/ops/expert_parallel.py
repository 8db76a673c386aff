"""The Mixture-of-Experts layer over a mesh: how it is sharded, and its experts' part."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from te_jax._src.base.activations import wide_dtype
from te_jax._src.base.router import check_integer
from te_jax._src.ops.ep_delivery import deliver, experts_per_rank, make_layout
from te_jax._src.ops.ep_rounds import experts_in_rounds
from te_jax._src.ops.expert_passes import ExpertParams, ExpertsSpec
from te_jax._src.primitives import ep_exchange

# The dimension of each of the experts' parameters that is H.
_HIDDEN_DIMS = {"wi": 1, "wo": 2, "bo": 1}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertParallel:
    """How `moe` spreads tokens and experts over the mesh of `jax.set_mesh`.

    Attributes:
      axis: The mesh axis that splits the experts. It splits the tokens too.
      data_axes: Further axes that split the tokens; x's leading dimension is split over
        `(*data_axes, axis)`.
      fsdp_axes: Axes that split the H dimension of the experts' weights, which are gathered for
        use. They are usually among the data axes.
      capacity_factor: A rank's experts have room for this many times the slots of its own tokens,
        rounded up. None is the worst case, which is the number of ranks.
      overflow: What a rank does with more slots than that: works them off in further "rounds", or
        "drop"s them, last (source rank, token, slot) first.
      chunks: Splits each rank's tokens, so that one chunk's exchange can overlap another's
        products. Each chunk has its own capacity.
    """

    axis: str = "ep"
    data_axes: tuple[str, ...] = ()
    fsdp_axes: tuple[str, ...] = ()
    capacity_factor: float | None = 2.0
    overflow: Literal["rounds", "drop"] = "rounds"
    chunks: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str):
            raise TypeError(f"axis must be the name of one mesh axis; got {self.axis!r}.")
        for name in "data_axes", "fsdp_axes":
            object.__setattr__(self, name, _as_axes(name, getattr(self, name), self.axis))
        if (factor := self.capacity_factor) is not None:
            if not isinstance(factor, numbers.Real) or isinstance(factor, bool):
                raise TypeError(f"capacity_factor must be a number or None; got {factor!r}.")
            if not 0 < factor < math.inf:
                raise ValueError(f"capacity_factor must be positive and finite; got {factor}.")
        if self.overflow not in ("rounds", "drop"):
            raise ValueError(f'overflow must be "rounds" or "drop"; got {self.overflow!r}.')
        check_integer("chunks", self.chunks, 1)

    @property
    def token_axes(self) -> tuple[str, ...]:
        """The mesh axes that split the tokens."""
        return (*self.data_axes, self.axis)


def _as_axes(name: str, value: Any, expert_axis: str) -> tuple[str, ...]:
    axes = (value,) if isinstance(value, str) else value
    if not isinstance(axes, tuple | list) or not all(isinstance(axis, str) for axis in axes):
        raise TypeError(f"{name} must be a tuple of mesh axis names; got {value!r}.")
    if len({*axes, expert_axis}) <= len(axes):
        raise ValueError(
            f"{name} must differ from each other and from axis={expert_axis!r}; got {value!r}."
        )
    return tuple(axes)


def shard_layer(
    body: Callable[..., tuple[jax.Array, Any]],
    x: jax.Array,
    params: Any,
    mask: jax.Array | None,
    parallel: ExpertParallel,
) -> tuple[jax.Array, Any]:
    """Runs `body(x, params, mask) -> (y, stats)` on each device's tokens and experts.

    `params` is a `MoEParams`. The body sees its experts whole, and must return statistics
    that are the same on all devices.
    """
    mesh = jax.sharding.get_abstract_mesh()
    _check_mesh(mesh, x, params.experts, parallel)
    if not x.size:  # XLA crashes if an empty array crosses a shard_map, so mask a token instead.
        blank = jnp.zeros((mesh.size, x.shape[-1]), x.dtype)
        return x, shard_layer(body, blank, params, jnp.zeros(mesh.size, bool), parallel)[1]

    def on_one_device(x: jax.Array, params: Any, mask: jax.Array | None) -> tuple[jax.Array, Any]:
        params = jax.tree.map(lambda leaf: _vary(leaf, parallel.token_axes), params)
        experts = _gather_experts(params.experts, x.dtype, parallel)
        return body(x, dataclasses.replace(params, experts=experts), mask)

    tokens = P(parallel.token_axes)
    param_specs = dataclasses.replace(
        jax.tree.map(lambda _: P(), params), experts=_expert_specs(params.experts, parallel)
    )
    arguments, specs = (x, params, mask), (tokens, param_specs, None if mask is None else tokens)
    if mesh.explicit_axes:
        arguments = jax.tree.map(lambda a, spec: _reshard(a, spec, mesh), arguments, specs)
    y, stats = jax.shard_map(
        on_one_device,
        in_specs=specs,
        out_specs=(tokens, P()),
        axis_names={*mesh.axis_names} - {*mesh.manual_axes},
    )(*arguments)
    return _reshard(y, jax.typeof(x).sharding.spec, mesh) if mesh.explicit_axes else y, stats


def parallel_experts(
    x: jax.Array,
    expert_ids: jax.Array,
    weights: jax.Array,
    params: ExpertParams,
    parallel: ExpertParallel,
    *,
    num_experts: int,
    spec: ExpertsSpec,
) -> tuple[jax.Array, jax.Array]:
    """`experts` inside `shard_layer`: y [T, H], and the slots dropped on all devices together."""
    drops = parallel.overflow == "drop"
    chunks = max(1, min(parallel.chunks, len(x)))
    weights = weights.astype(wide_dtype(x.dtype))
    deliveries = []
    pieces = (jnp.array_split(array, chunks) for array in (x, expert_ids, weights))
    for tokens, ids, slot_weights in zip(*pieces, strict=True):
        capacity = _capacity(parallel.capacity_factor, slots=ids.size)
        layout = make_layout(ids, num_experts, parallel.axis, capacity, drops)
        deliveries.append(deliver(tokens, ids, slot_weights, layout, spec.call, as_fp8=spec.fp8))
    results = experts_in_rounds(deliveries, params, spec)
    ys = [
        ep_exchange.collect(delivery.plan, sums, layout=delivery.layout, call=spec.call)[0]
        for delivery, sums in zip(deliveries, results, strict=True)
    ]
    dropped = jnp.int32(0)
    if drops:
        dropped = jax.lax.psum(
            sum(delivery.dropped for delivery in deliveries), parallel.token_axes
        )
    return jnp.concatenate(ys), dropped


def _capacity(factor: float | None, slots: int) -> int | None:
    # In binary, 1.1 * 50 would round up to 56.
    return None if factor is None else math.ceil(Fraction(str(factor)) * slots)


def _check_mesh(
    mesh: AbstractMesh, x: jax.Array, experts: ExpertParams, parallel: ExpertParallel
) -> None:
    if mesh.empty:
        raise ValueError("parallel needs a mesh: call moe, or jit it, under jax.set_mesh(mesh).")
    for axis in *parallel.token_axes, *parallel.fsdp_axes:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"parallel names the axis {axis!r}, but the mesh has only {list(mesh.axis_names)}."
            )
        if axis in mesh.manual_axes:
            raise ValueError(
                f"parallel names the axis {axis!r} of an enclosing shard_map. Call moe outside it, "
                "or use te_jax.ep.dispatch and combine inside."
            )
    experts_per_rank(experts.wi.shape[0], mesh.shape[parallel.axis], parallel.axis)
    if x.ndim < 2:
        raise ValueError(f"With parallel, x must have shape [T, ..., H]; got {list(x.shape)}.")
    for what, size, axes in (
        ("x's leading dimension", x.shape[0], parallel.token_axes),
        ("hidden_size", x.shape[-1], parallel.fsdp_axes),
    ):
        if size % (devices := math.prod(mesh.shape[axis] for axis in axes)):
            raise ValueError(
                f"{what} must be a multiple of the {devices} devices on the axes {list(axes)}; "
                f"got {size}."
            )


def _map_experts(
    function: Callable[[jax.Array, int | None], Any], experts: ExpertParams
) -> ExpertParams:
    """Applies `function(array, the dimension that FSDP splits or None)` to each array."""

    def visit(path: Any, array: jax.Array) -> Any:
        # The arrays inside `QuantizedWeights` have blocks, which need not divide as H does.
        return function(array, _HIDDEN_DIMS.get(path[0].name) if len(path) == 1 else None)

    return jax.tree.map_with_path(visit, experts)


def _expert_specs(experts: ExpertParams, parallel: ExpertParallel) -> ExpertParams:
    def spec(array: jax.Array, hidden: int | None) -> P:
        rest = (parallel.fsdp_axes if dim == hidden else None for dim in range(1, array.ndim))
        return P(parallel.axis, *rest)

    return _map_experts(spec, experts)


def _gather_experts(experts: ExpertParams, dtype: Any, parallel: ExpertParallel) -> ExpertParams:
    def gather(array: jax.Array, hidden: int | None) -> jax.Array:
        for axis in reversed(parallel.fsdp_axes if hidden else ()):
            # Devices that hold the same tokens compute the same gradient, so it is cut, not summed.
            to = "varying" if axis in parallel.data_axes else "invarying"
            array = jax.lax.all_gather(array.astype(dtype), axis, axis=hidden, tiled=True, to=to)
        return array

    return _map_experts(gather, experts)


def _vary(array: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """The cast's transpose sums a gradient over the devices that used copies of the array."""
    varying = jax.typeof(array).manual_axis_type.varying
    return jax.lax.pcast(array, tuple(a for a in axes if a not in varying), to="varying")


def _reshard(array: jax.Array, spec: P, mesh: AbstractMesh) -> jax.Array:
    """Reshards over the Explicit axes of `spec`; the compiler sees to the Auto ones."""
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    explicit = (tuple(axis for axis in entry if axis in mesh.explicit_axes) for entry in entries)
    return jax.reshard(array, P(*explicit))
