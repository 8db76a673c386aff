"""The layer's one sharding wrapper: runs a body on each device's tokens.

Nobody sees the sort inside `experts` or `moe`, so each device can sort its own tokens. Left to the
compiler, every device would gather all tokens and repeat the same work.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from te_jax._src.core import stages, versions
from te_jax._src.core.derivatives import collective
from te_jax._src.core.meshes import (
    axes_of,
    device_count,
    explicit_part,
    mesh_of,
    vary_over,
    varying_axes,
)
from te_jax._src.experts.activations import BuiltIn, Own, is_cacheable
from te_jax._src.experts.lora import LoRA
from te_jax._src.experts.params import ExpertParams
from te_jax._src.experts.prepared import reading
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.layer import splits
from te_jax._src.layer.parallel import ExpertParallel
from te_jax._src.layer.placement import Placement, place_tokens, remarks


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """What is static about a call of `moe` or `experts`, and the same on all devices."""

    experts: ExpertsSpec
    num_experts: int
    parallel: ExpertParallel | None
    placement: Placement = Placement()  # noqa: RUF009
    shared_activation: BuiltIn | Own | None = None  # If it is not the routed experts'
    remarks: tuple[str, ...] = ()  # What `explain` says of the whole call
    quantised_width: int | None = None  # F, if the call itself has to quantise the experts

    @property
    def shared(self) -> ExpertsSpec:
        activation = self.shared_activation or self.experts.activation
        return dataclasses.replace(self.experts, activation=activation)


class Inputs(NamedTuple):
    """A layer's arrays, by how they are split."""

    x: jax.Array  # [..., H]
    per_token: Any  # A pytree whose arrays begin with x's leading axes
    experts: ExpertParams  # The routed ones
    activation: Sequence[jax.Array]  # What a caller's activation holds
    shared: ExpertParams | None = None
    others: Any = None  # A pytree that every device has whole
    lora: LoRA | None = None
    values: ExpertParams | None = (
        None  # Matrices to read, if those of `experts` only get the gradient
    )
    transposed: ExpertParams | None = None  # Those values' other layout, in FP8
    totals: ExpertParams | None = None  # As `run_experts` takes them

    def to_read(self) -> ExpertParams:
        """The routed experts, with any `values` in their place."""
        return (
            self.experts
            if self.values is None
            else reading(self.experts, self.values, self.transposed)
        )


class Outputs(NamedTuple):
    y: Any  # Like x
    per_token: Any = None
    same: Any = None  # On all devices
    totals: ExpertParams | None = None  # As `run_experts` returned them


# (spec, one device's inputs) -> its outputs
Body = Callable[[Any, Inputs], Outputs]


def mesh_for(spec: LayerSpec, inputs: Inputs) -> AbstractMesh:
    if spec.parallel:
        return jax.sharding.get_abstract_mesh()
    return mesh_of(map(jax.typeof, jax.tree.leaves(inputs)))


def on_each_device(body: Body, spec: LayerSpec, inputs: Inputs) -> Outputs:
    """Runs `body` on each device's tokens, with its part of the experts."""
    x, parallel, mesh = inputs.x, spec.parallel, mesh_for(spec, inputs)
    if not parallel and not mesh.explicit_axes and device_count(mesh, mesh.auto_axes) == 1:
        return _varying_as(inputs.totals, body(spec, inputs))
    mapped = versions.axes_of_vmaps()
    if parallel:
        splits.check_mesh(mesh, parallel, mapped)
        for params, their in (inputs.experts, spec.experts), (inputs.shared, spec.shared):
            if params:
                splits.check_tensor_split(params, their, device_count(mesh, parallel.tensor_axes))
                splits.check_sizes(params, mesh, parallel)
    placement = place_tokens(x, mesh, parallel, mapped)
    if x.size == 0:  # XLA crashes if an empty array crosses a shard_map.
        inputs = jax.reshard(inputs, jax.NamedSharding(mesh, P())) if mesh.explicit_axes else inputs
        return body(dataclasses.replace(spec, parallel=None), inputs)
    _check_closure(spec.experts.activation)
    in_order = spec.experts.call.options.batch_invariant
    spec = dataclasses.replace(
        spec, placement=dataclasses.replace(placement, sums_in_order=in_order)
    )
    # Without jit, shard_map would run op by op, and need devices that an array's type lacks.
    if is_cacheable(spec.experts.activation):
        with versions.without_axes_of_vmaps():
            return _compiled(body, spec, mesh, inputs)
    return jax.jit(functools.partial(_sharded, body, spec, mesh))(inputs)


def _sharded(body: Body, spec: LayerSpec, mesh: AbstractMesh, inputs: Inputs) -> Outputs:
    parallel, placement, given = spec.parallel, spec.placement, jax.typeof(inputs.x).sharding.spec
    specs = _in_specs(inputs, parallel, placement)
    gathered = _gathered_over((inputs.experts, inputs.shared), (specs.experts, specs.shared))
    placement = dataclasses.replace(
        placement, remarks=tuple(remarks(placement, mesh, parallel, gathered))
    )

    their_own = jax.tree.map(lambda total: jax.typeof(total).sharding.spec, inputs.totals)

    def on_device(inputs: Inputs) -> Outputs:
        totals, inputs = inputs.totals, vary_over(placement.even, inputs)
        if parallel:
            for_use = functools.partial(
                splits.for_use, dtype=inputs.x.dtype, parallel=parallel, placement=placement
            )
            inputs = inputs._replace(
                experts=for_use(inputs.experts, is_routed=True),
                shared=inputs.shared and for_use(inputs.shared, is_routed=False),
                lora=for_use(inputs.lora, is_routed=True),
                values=for_use(inputs.values, is_routed=True),
            )
        return _varying_as(totals, body(dataclasses.replace(spec, placement=placement), inputs))

    if mesh.manual_axes:
        # JAX cannot lower the residuals of one shard_map inside another, so keep only the inputs.
        on_device = jax.checkpoint(on_device)

    def on_all(batches: Sequence[stages.Batch], inputs: Inputs) -> Outputs:
        in_specs = stages.batched_specs(batches, specs)
        of_results = functools.partial(stages.batched_specs, batches, of_results=True)
        with jax.sharding.use_abstract_mesh(mesh):
            outputs = jax.shard_map(
                functools.partial(stages.over_batches, batches, on_device),
                in_specs=(in_specs,),
                out_specs=of_results(Outputs(specs.x, specs.x, P(), specs.totals)),
                axis_names=frozenset(mesh.explicit_axes + mesh.auto_axes),
            )(_reshard(inputs, in_specs, mesh))
            return _reshard(
                outputs, of_results(Outputs(given, P(*given[:-1]), P(), their_own)), mesh
            )

    if placement.mapped and is_cacheable(spec.experts.activation):
        return stages.staged(on_all, inputs, placement.mapped)
    return on_all((), inputs)


_compiled = jax.jit(_sharded, static_argnums=(0, 1, 2))


def _varying_as(totals: ExpertParams | None, outputs: Outputs) -> Outputs:
    """Gives the totals their first types back. Any axis that they gained has one device."""

    def as_before(before: jax.Array, after: jax.Array) -> jax.Array:
        gained = varying_axes([jax.typeof(after)]) - varying_axes([jax.typeof(before)])
        total = functools.partial(jax.lax.psum, axis_name=tuple(sorted(gained, key=str)))
        return collective(total, after) if gained else after

    return outputs._replace(totals=jax.tree.map(as_before, totals, outputs.totals))


def _in_specs(inputs: Inputs, parallel: ExpertParallel | None, placement: Placement) -> Any:
    """A PartitionSpec for each array."""
    tokens = P(*(axes or None for axes in placement.by_dimension))
    specs = jax.tree.map(lambda _: P(), inputs)
    if parallel:
        routed = "experts", "lora", "values", "transposed", "totals"
        specs = specs._replace(
            shared=inputs.shared and splits.expert_specs(inputs.shared, parallel, is_routed=False),
            **{
                n: splits.expert_specs(getattr(inputs, n), parallel, is_routed=True) for n in routed
            },
        )

    def keeping_reduced(array: jax.Array, spec: P) -> P:
        """A parameter typed `reduced` gets each device's own term of its gradient."""
        axes = jax.typeof(array).sharding.spec.reduced & set(placement.even)
        return spec.update(reduced=axes.difference(*map(axes_of, spec)))

    specs = jax.tree.map(keeping_reduced, inputs, specs)
    return specs._replace(x=tokens, per_token=jax.tree.map(lambda _: tokens, inputs.per_token))


def _gathered_over(arrays: Any, specs: Any) -> set[str]:
    """The Explicit axes that split some array along a dimension where its spec does not."""
    axes: set[str] = set()
    for array, spec in zip(jax.tree.leaves(arrays), jax.tree.leaves(specs), strict=True):
        wanted = (*spec.partitions, *[None] * array.ndim)
        for has, wants in zip(jax.typeof(array).sharding.spec.partitions, wanted, strict=False):
            axes |= set(axes_of(has)) - set(axes_of(wants))
    return axes


def _reshard(tree: Any, specs: Any, mesh: AbstractMesh) -> Any:
    """Reshards over the Explicit axes of `specs`, a prefix of `tree`. XLA sees to Auto ones."""
    if not mesh.explicit_axes:
        return tree
    return jax.tree.map(
        lambda spec, part: jax.reshard(part, explicit_part(spec, mesh)), specs, tree
    )


def _check_closure(activation: Any) -> None:
    if isinstance(activation, Own) and any(
        t.sharding.mesh.explicit_axes for t in activation.closure
    ):
        raise TypeError(
            "On a mesh with Explicit axes, JAX cannot give each device an array that the "
            "activation closes over. Let it hold the array instead: "
            "activation=jax.tree_util.Partial(function, array)."
        )
