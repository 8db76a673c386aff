"""Runs a primitive shard by shard. XLA would otherwise gather every operand of an FFI call."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from te_jax._src.core import versions
from te_jax._src.core.call import Call, warn_once
from te_jax._src.core.meshes import Axes, axes_of, device_count, mesh_of

Types = Sequence[jax.ShapeDtypeStruct]
# `(result types, operands)` -> the results.
Run = Callable[[Types, Any], Sequence[jax.Array]]
# The mesh axes that split each letter.
Assignment = Mapping[str, Axes]


@dataclasses.dataclass(frozen=True)
class Partitioning:
    """How a primitive divides among devices, with a letter for each dimension as in einsum.

    Attributes:
      operands: The letters of each operand that is present, in order.
      results: Those of each result. Shards of a letter that a result lacks are summed.
      letters: Those that may be split; where two want one mesh axis, the earlier gets it.
      disjoint: Summed letters whose shards each fill other elements, so sums need no widening.
      block: A capital letter counts blocks of this many of its small letter's elements. It is split
        along with that letter, which must then divide into whole blocks.
      localize: Adapts one shard's operands, given its position along each split letter and its
        result types: `localize(position, results, operands) -> operands`.
    """

    operands: list[str]
    results: list[str]
    letters: str
    disjoint: str = ""
    block: int = 1
    localize: Callable[..., Any] | None = None

    @classmethod
    def of(
        cls, operands: Any, dims: Mapping[str, str], results: str, letters: str, **options: Any
    ) -> "Partitioning":
        """`dims` has the letters of the operands that can be split, by name.

        Commas separate the letters of the results, and those of the arrays in one operand.
        """
        flat: list[str] = []
        for name, operand in operands._asdict().items():
            if arrays := jax.tree.leaves(operand):
                flat += dims[name].split(",") if name in dims else ["_" * x.ndim for x in arrays]
        return cls(flat, results.split(","), letters, **options)

    @classmethod
    def whole(cls, operands: Any, results: Types) -> "Partitioning":
        """For a primitive that every device computes in full."""
        return cls.of(operands, {}, ",".join("_" * x.ndim for x in results), letters="")

    def stacked(self) -> "Partitioning":
        """With a leading axis "z" on every array, which has the first choice of mesh axes."""

        def localize(position: Any, results: Types, operands: Any) -> Any:
            assert self.localize
            types = [t.update(shape=t.shape[1:]) for t in results]
            return jax.vmap(functools.partial(self.localize, position, types))(operands)

        return dataclasses.replace(
            self,
            operands=["z" + names for names in self.operands],
            results=["z" + names for names in self.results],
            letters="z" + self.letters,
            localize=self.localize and localize,
        )

    def divides(self, letter: str, size: int, devices: int) -> bool:
        has_blocks = letter.upper() in "".join(self.operands + self.results)
        return size % (devices * (self.block if has_blocks else 1)) == 0


def _assign(
    division: Partitioning, letters: str, arrays: Sequence[Any], mesh: Any
) -> dict[str, Axes]:
    """Gives each letter the first axes that some array shards it over and that are still free."""
    assignment: dict[str, Axes] = {}
    for letter in letters:
        for names, array in zip(division.operands + division.results, arrays, strict=False):
            if letter in assignment or letter not in names:
                continue
            dim = names.index(letter)
            spec = (*array.sharding.spec.partitions, *[None] * array.ndim)
            taken = {axis for axes in assignment.values() for axis in axes}
            axes = tuple(axis for axis in axes_of(spec[dim]) if axis not in taken)
            if axes and division.divides(letter, array.shape[dim], device_count(mesh, axes)):
                assignment[letter] = axes
    return assignment


def _specs(dims: Sequence[str], assignment: Assignment) -> list[PartitionSpec]:
    return [PartitionSpec(*map(assignment.get, names.lower())) for names in dims]


def _local_types(
    dims: Sequence[str], arrays: Sequence[Any], assignment: Assignment, mesh: Any
) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(
            [
                size // device_count(mesh, assignment.get(letter, ()))
                for letter, size in zip(names.lower(), x.shape, strict=True)
            ],
            x.dtype,
        )
        for names, x in zip(dims, arrays, strict=True)
    ]


def _assignment(
    division: Partitioning, operands: Sequence[Any], results: Sequence[Any], mesh: Any
) -> Assignment:
    return _assign(division, division.letters, [*operands, *results], mesh)


def infer_shardings(
    division: Partitioning, operands: Sequence[Any], mesh: Any
) -> list[NamedSharding]:
    """Each result's dimensions are sharded like the operands' of the same letter."""
    shardings = []
    for names in division.results:
        letters = "".join(letter for letter in names.lower() if letter in division.letters)
        (spec,) = _specs([names], _assign(division, letters, operands, mesh))
        shardings.append(NamedSharding(mesh, spec))
    return shardings


def possible_shards(
    division: Partitioning, operands: Sequence[Any], results: Sequence[Any], mesh: Any
) -> Iterator[Types]:
    """The operands' types on one device, as their explicit shardings have it.

    Then what they would be if the compiler split any one letter over some Auto axes too.
    """
    assignment = _assignment(division, operands, results, mesh)
    known = _local_types(division.operands, operands, assignment, mesh)
    yield known
    sizes: dict[str, int] = {}
    for names, array in zip(division.operands, known, strict=True):
        sizes.update(zip(names, array.shape, strict=True))
    free = [] if mesh.manual_axes else [axis for axis in mesh.auto_axes if mesh.shape[axis] > 1]
    subsets = (axes for n in range(len(free)) for axes in itertools.combinations(free, n + 1))
    for devices, axes in {device_count(mesh, axes): axes for axes in subsets}.items():
        for letter in division.letters:
            if letter in sizes and division.divides(letter, sizes[letter], devices):
                yield _local_types(division.operands, known, {letter: axes}, mesh)


def _on_one_shard(
    run: Run, division: Partitioning, assignment: Assignment, results: Sequence[Any], mesh: Any
) -> Callable[..., list[jax.Array]]:
    types = _local_types(division.results, results, assignment, mesh)
    summed = [
        [letter for letter in assignment if letter not in names.lower()]
        for names in division.results
    ]
    partial_types = [
        t.update(dtype=jnp.promote_types(t.dtype, jnp.float32))
        if jnp.issubdtype(t.dtype, jnp.floating) and set(letters) - set(division.disjoint)
        else t
        for t, letters in zip(types, summed, strict=True)
    ]

    def compute(operands: Any) -> list[jax.Array]:
        if division.localize and assignment:
            position = {letter: jax.lax.axis_index(axes) for letter, axes in assignment.items()}
            operands = division.localize(position, types, operands)
        return [
            jax.lax.psum(part, sum((assignment[letter] for letter in letters), ())).astype(t.dtype)
            for part, t, letters in zip(run(partial_types, operands), types, summed, strict=True)
        ]

    return compute


def partition(run: Run, division: Partitioning, ctx: Any, call: Call) -> Run:
    """Spreads `run` over the devices of the lowering context `ctx`."""
    mesh = mesh_of(ctx.avals_in)
    if mesh.empty:  # `in_shardings` and `with mesh:` leave no trace in types.
        has_auto_axes = versions.program_mesh(ctx).size > 1
    else:
        has_auto_axes = device_count(mesh, mesh.auto_axes) > 1

    if not (has_auto_axes and division.letters):
        return _by_types(run, division, ctx.avals_out, mesh) if mesh.explicit_axes else run
    if mesh.manual_axes:
        # custom_partitioning does not work inside a shard_map.
        warn_once(
            call,
            f"gathers any operand that is sharded over the Auto axes {mesh.auto_axes}",
            "inside a shard_map, only Explicit and Manual axes can stay split",
        )
        return _by_types(run, division, ctx.avals_out, mesh)
    if ctx.module_context.lowering_parameters.for_export:
        raise ValueError(
            f"{call} cannot be exported for a mesh with Auto axes. "
            "Make them Explicit, or call it inside shard_map."
        )
    return _by_compiler(run, division, ctx.avals_out, mesh)


def _by_types(run: Run, division: Partitioning, avals_out: Sequence[Any], mesh: Any) -> Run:
    """Splits `run` as its operands' and results' types say."""

    def sharded(results: Types, named: Any) -> list[jax.Array]:
        tree: Any
        operands, tree = jax.tree.flatten(named)
        assignment = _assignment(division, [jax.typeof(x) for x in operands], avals_out, mesh)
        in_specs = _specs(division.operands, assignment)
        types = _local_types(division.operands, operands, assignment, mesh)

        def compute(*shards: jax.Array | None) -> list[jax.Array]:
            return _on_one_shard(run, division, assignment, results, mesh)(
                tree.unflatten(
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
                out_specs=_specs(division.results, assignment),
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


def _by_compiler(run: Run, division: Partitioning, avals_out: Sequence[Any], mesh: Any) -> Run:
    """Splits `run` as the compiler shards its operands and results."""

    def partitioned(results: Types, named: Any) -> Sequence[jax.Array]:
        tree: Any
        operands, tree = jax.tree.flatten(named)

        def assign_shards(mesh: Any, operand_types: Any, result_types: Any) -> tuple[Any, ...]:
            assignment = _assignment(division, operand_types, result_types, mesh)

            def compute(*operands: jax.Array) -> list[jax.Array]:
                # The caller's mesh may still be set, but these arrays belong to one device.
                with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                    return _on_one_shard(run, division, assignment, results, mesh)(
                        tree.unflatten(operands)
                    )

            return (
                mesh,
                compute,
                [NamedSharding(mesh, spec) for spec in _specs(division.results, assignment)],
                tuple(NamedSharding(mesh, spec) for spec in _specs(division.operands, assignment)),
            )

        function = custom_partitioning(
            lambda *operands: list(run(results, tree.unflatten(operands)))
        )
        function.def_partition(assign_shards, sharding_rule=_shardy_rule(division))
        if not mesh.explicit_axes:
            return function(*operands)
        out_specs = [aval.sharding.spec for aval in avals_out]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(lambda *xs: function(*xs), out_sharding=out_specs)(
                *operands
            )

    return partitioned


def _shardy_rule(division: Partitioning) -> SdyShardingRule:
    whole: list[str] = []

    def factor(letter: str) -> str:
        if letter in division.letters:
            return letter
        whole.append(f"whole{len(whole)}")
        return whole[-1]

    operands, results = (
        tuple(tuple(map(factor, names)) for names in side)
        for side in (division.operands, division.results)
    )
    # Shardy wants them in order of first appearance.
    summed = [
        c for c in dict.fromkeys("".join(division.operands)) if c not in "".join(division.results)
    ]
    return SdyShardingRule(
        operands,  # type: ignore[arg-type]
        results,  # type: ignore[arg-type]
        reduction_factors=tuple(letter for letter in summed if letter in division.letters),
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
