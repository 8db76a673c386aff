"""Runs a primitive shard by shard. XLA would otherwise gather every operand of an FFI call."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from te_jax._src.base import versions
from te_jax._src.base.call import Call, warn_once
from te_jax._src.base.meshes import Axes, axes_of, mesh_of

Types = Sequence[jax.ShapeDtypeStruct]
# Computes results of the given types from operands.
Run = Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Split:
    """How a primitive divides among devices, as in einsum: "mk,kn->mn".

    Attributes:
      equation: A letter for each dimension. Shards of a letter that a result lacks are summed.
      letters: Those that may be split; where two want one mesh axis, the earlier gets it.
      disjoint: Summed letters whose shards each fill other elements, so sums need no widening.
      block: A capital letter counts blocks of this many of its small letter's elements. It is split
        along with that letter, which must then divide into whole blocks.
      localize: Adapts one shard's operands, given its position along each split letter and its
        result types: `localize(position, results, *operands) -> operands`.
    """

    equation: str
    letters: str
    disjoint: str = ""
    block: int = 1
    localize: Callable[..., Sequence[Any]] | None = None

    @classmethod
    def whole(cls, operands: Sequence[Any], results: Types) -> "Split":
        """For a primitive that every device computes in full."""
        sides = (",".join("_" * x.ndim for x in side) for side in (operands, results))
        return cls("->".join(sides), letters="")

    @property
    def operands(self) -> list[str]:
        return self.equation.split("->")[0].split(",")

    @property
    def results(self) -> list[str]:
        return self.equation.split("->")[1].split(",")


def _assign(split: Split, letters: str, arrays: Sequence[Any], mesh: Any) -> dict[str, Axes]:
    """Gives each letter the first axes that some array shards it over and that are still free."""
    plan: dict[str, Axes] = {}
    for letter in letters:
        block = split.block if letter.upper() in split.equation else 1
        for names, array in zip(split.operands + split.results, arrays, strict=False):
            if letter in plan or letter not in names:
                continue
            dim = names.index(letter)
            spec = (*array.sharding.spec.partitions, *[None] * array.ndim)
            taken = {axis for axes in plan.values() for axis in axes}
            axes = tuple(axis for axis in axes_of(spec[dim]) if axis not in taken)
            if axes and array.shape[dim] % (block * _count(mesh, axes)) == 0:
                plan[letter] = axes
    return plan


def _count(mesh: Any, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _specs(dims: Sequence[str], plan: Mapping[str, Axes]) -> list[PartitionSpec]:
    return [PartitionSpec(*map(plan.get, names.lower())) for names in dims]


def _local_types(
    dims: Sequence[str], arrays: Sequence[Any], plan: Mapping[str, Axes], mesh: Any
) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(
            [
                size // _count(mesh, plan.get(letter, ()))
                for letter, size in zip(names.lower(), x.shape, strict=True)
            ],
            x.dtype,
        )
        for names, x in zip(dims, arrays, strict=True)
    ]


def _plan(split: Split, operands: Sequence[Any], results: Sequence[Any], mesh: Any) -> dict:
    return _assign(split, split.letters, [*operands, *results], mesh)


def infer_shardings(split: Split, operands: Sequence[Any], mesh: Any) -> list[NamedSharding]:
    """Each result's dimensions are sharded like the operands' of the same letter."""
    shardings = []
    for names in split.results:
        letters = "".join(letter for letter in names.lower() if letter in split.letters)
        (spec,) = _specs([names], _assign(split, letters, operands, mesh))
        shardings.append(NamedSharding(mesh, spec))
    return shardings


def shard_types(split: Split, operands: Sequence[Any], results: Sequence[Any], mesh: Any) -> Types:
    """The operands' types on one device, as far as their explicit shardings tell."""
    return _local_types(split.operands, operands, _plan(split, operands, results, mesh), mesh)


def _on_one_shard(
    run: Run, split: Split, plan: Mapping[str, Axes], results: Sequence[Any], mesh: Any
) -> Callable[..., list[jax.Array]]:
    types = _local_types(split.results, results, plan, mesh)
    summed = [[letter for letter in plan if letter not in names.lower()] for names in split.results]
    partial_types = [
        t.update(dtype=jnp.promote_types(t.dtype, jnp.float32))
        if jnp.issubdtype(t.dtype, jnp.floating) and set(letters) - set(split.disjoint)
        else t
        for t, letters in zip(types, summed, strict=True)
    ]

    def compute(*operands: jax.Array) -> list[jax.Array]:
        if split.localize and plan:
            position = {letter: jax.lax.axis_index(axes) for letter, axes in plan.items()}
            operands = tuple(split.localize(position, types, *operands))
        return [
            jax.lax.psum(part, sum((plan[letter] for letter in letters), ())).astype(t.dtype)
            for part, t, letters in zip(run(partial_types, *operands), types, summed, strict=True)
        ]

    return compute


def partition(run: Run, split: Split, ctx: Any, call: Call) -> Run:
    """Spreads `run` over the devices of the lowering context `ctx`."""
    mesh = mesh_of(ctx.avals_in)
    if mesh.empty:  # `in_shardings` and `with mesh:` leave no trace in types.
        has_auto_axes = versions.program_mesh(ctx).size > 1
    else:
        has_auto_axes = _count(mesh, mesh.auto_axes) > 1

    if not (has_auto_axes and split.letters):
        return _by_types(run, split, ctx.avals_out, mesh) if mesh.explicit_axes else run
    if mesh.manual_axes:
        # custom_partitioning does not work inside a shard_map.
        warn_once(
            call,
            f"gathers any operand that is sharded over the Auto axes {mesh.auto_axes}",
            "inside a shard_map, only Explicit and Manual axes can stay split",
        )
        return _by_types(run, split, ctx.avals_out, mesh)
    if ctx.module_context.lowering_parameters.for_export:
        raise ValueError(
            f"{call} cannot be exported for a mesh with Auto axes. "
            "Make them Explicit, or call it inside shard_map."
        )
    return _by_compiler(run, split, ctx.avals_out, mesh)


def _by_types(run: Run, split: Split, avals_out: Sequence[Any], mesh: Any) -> Run:
    """Splits `run` as its operands' and results' types say."""

    def sharded(results: Types, *operands: jax.Array) -> list[jax.Array]:
        plan = _plan(split, [jax.typeof(x) for x in operands], avals_out, mesh)
        in_specs = _specs(split.operands, plan)
        types = _local_types(split.operands, operands, plan, mesh)

        def compute(*shards: jax.Array | None) -> list[jax.Array]:
            return _on_one_shard(run, split, plan, results, mesh)(
                *(
                    jnp.zeros(t.shape, t.dtype) if x is None else x
                    for x, t in zip(shards, types, strict=True)
                )
            )

        def reshard(x: jax.Array, spec: PartitionSpec) -> jax.Array:
            return jax.reshard(x, spec) if mesh.explicit_axes else x

        with jax.sharding.use_abstract_mesh(mesh):
            # An empty operand of a shard_map crashes Shardy, so it is made anew inside.
            outputs = jax.shard_map(
                compute,
                in_specs=tuple(in_specs),
                out_specs=_specs(split.results, plan),
                axis_names=frozenset(mesh.explicit_axes + mesh.auto_axes),
                check_vma=False,
            )(
                *(
                    None if x.size == 0 else reshard(x, spec)
                    for x, spec in zip(operands, in_specs, strict=True)
                )
            )
            return [reshard(x, a.sharding.spec) for x, a in zip(outputs, avals_out, strict=True)]

    return sharded


def _by_compiler(run: Run, split: Split, avals_out: Sequence[Any], mesh: Any) -> Run:
    """Splits `run` as the compiler shards its operands and results."""

    def partitioned(results: Types, *operands: jax.Array) -> Sequence[jax.Array]:
        def plan_shards(mesh: Any, operand_types: Any, result_types: Any) -> tuple[Any, ...]:
            plan = _plan(split, operand_types, result_types, mesh)

            def compute(*operands: jax.Array) -> list[jax.Array]:
                # The caller's mesh may still be set, but these arrays belong to one device.
                with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                    return _on_one_shard(run, split, plan, results, mesh)(*operands)

            return (
                mesh,
                compute,
                [NamedSharding(mesh, spec) for spec in _specs(split.results, plan)],
                tuple(NamedSharding(mesh, spec) for spec in _specs(split.operands, plan)),
            )

        function = custom_partitioning(lambda *operands: list(run(results, *operands)))
        function.def_partition(plan_shards, sharding_rule=_shardy_rule(split))
        if not mesh.explicit_axes:
            return function(*operands)
        out_specs = [aval.sharding.spec for aval in avals_out]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(lambda *xs: function(*xs), out_sharding=out_specs)(
                *operands
            )

    return partitioned


def _shardy_rule(split: Split) -> SdyShardingRule:
    whole: list[str] = []

    def factor(letter: str) -> str:
        if letter in split.letters:
            return letter
        whole.append(f"whole{len(whole)}")
        return whole[-1]

    operands, results = (
        tuple(tuple(map(factor, names)) for names in side)
        for side in (split.operands, split.results)
    )
    # Shardy wants them in order of first appearance.
    summed = [c for c in dict.fromkeys("".join(split.operands)) if c not in "".join(split.results)]
    return SdyShardingRule(
        operands,  # type: ignore[arg-type]
        results,  # type: ignore[arg-type]
        reduction_factors=tuple(letter for letter in summed if letter in split.letters),
        need_replication_factors=tuple(whole),
    )


def over_batch(
    loop: Callable[..., Any], axes: Any, dims: Sequence[int | None], mesh: Any
) -> Callable[..., Any]:
    """Gives `loop` each device's share of a leading batch dimension that `axes` shard."""
    axes = axes_of(axes)

    def sharded(*operands: jax.Array) -> Any:
        in_specs = [PartitionSpec() if dim is None else PartitionSpec(axes) for dim in dims]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                loop, in_specs=tuple(in_specs), out_specs=PartitionSpec(axes), axis_names=set(axes)
            )(*operands)

    return sharded
