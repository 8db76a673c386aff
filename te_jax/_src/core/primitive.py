"""What every te_jax primitive shares: result types, batching, lowering and a row in `explain`."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import PartitionSpec

from te_jax._src.core import partitioning, versions
from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, Target, announce
from te_jax._src.core.derivatives import refuse_derivative
from te_jax._src.core.meshes import device_count, mesh_of, vary_alike, varying_axes
from te_jax._src.core.partitioning import Partitioning, Types


class Primitive(core.Primitive):
    """A primitive with a list of results. Call it as `primitive(operands, call=call, **params)`.

    `operands` is a NamedTuple of arrays or pytrees of them, with None for an absent one. Each rule
    is given one of the same structure, then `call` and the other, hashable, parameters by keyword.

    Args:
      results: `(operand_types)` -> a `ShapeDtypeStruct` for each result.
      select: `(target, operand_types)` -> the `Choice` of backend for one device. It must be pure.
      run: `(choice, result_types, operands)` -> the results on one device, by an FFI call or in
        plain JAX.
      partition: `(operand_types)` -> the `Partitioning` among devices. Without it each computes
        everything.
      jvp: `(operands, tangents)` -> the results and their tangents, where None is a zero. Without
        it the primitive serves a gradient rule, and only a second derivative asks for one.
      transpose: `(cotangents, operands)` -> the linear operands' gradients, by name.
      batch: `(axis_data, operands, dims)` -> the results and their batch dimensions, or None for
        the default, which is a loop.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        *,
        results: Callable[..., Types],
        select: Callable[..., Choice],
        run: Callable[..., Sequence[jax.Array]],
        partition: Callable[..., Partitioning] | None = None,
        jvp: Callable[..., tuple[Sequence[Any], Sequence[Any]]] | None = None,
        transpose: Callable[..., Mapping[str, Any]] | None = None,
        batch: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(name)
        self._results, self._select, self._run, self._partition = results, select, run, partition
        self._jvp_rule, self._transpose_rule, self._batch_rule = jvp, transpose, batch
        self.def_abstract_eval(self._result_avals)

        # Partitioning over Auto axes needs devices, and JAX then refuses to lower for an abstract
        # mesh. So a twin with the same rules is bound wherever types tell all about the sharding.
        self._twin = self
        if partition:
            versions.require_devices_during_lowering(self)
            self._twin = copy.copy(self)
        for primitive in {self, self._twin}:
            primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
            ad.primitive_jvps[primitive] = self._jvp
            ad.primitive_transposes[primitive] = self._transpose
            batching.fancy_primitive_batchers[primitive] = self._batch
            for platform in ("cpu", "cuda", None):
                rule = functools.partial(self._lower, platform)
                mlir.register_lowering(primitive, rule, platform)

    def __call__(
        self, operands: Any, *, call: Call, out_specs: Any = None, **params: Any
    ) -> Sequence[jax.Array]:
        """Binds the primitive. `out_specs` is a tuple that overrides the inferred shardings."""
        arrays, tree = jax.tree.flatten(operands)
        mesh = mesh_of(map(jax.typeof, arrays))
        primitive = self if mesh.empty or mesh.auto_axes else self._twin
        bind = functools.partial(
            primitive.bind, *vary_alike(*map(_summed, arrays)), tree=tree, call=call, **params
        )
        if not any(spec.unreduced for spec in out_specs or ()):
            return bind(out_specs=out_specs)
        # From JAX 0.12, an ordinary primitive can neither take nor return a pending sum.
        outputs = bind(out_specs=tuple(PartitionSpec(*spec.partitions) for spec in out_specs))
        return jax.reshard(outputs, [jax.NamedSharding(mesh, spec) for spec in out_specs])

    def choose(
        self, platform: str, avals: Sequence[Any], *, tree: Any, out_specs: Any, **params: Any
    ) -> Choice:
        """What lowering for `platform` will choose, as far as the operands' types tell."""
        if platform != "cpu" and versions.current_compute_type() == "device_host":
            # An accelerator's plugin has its own registry of host handlers, and aborts on a miss.
            refusal = (
                f'compute_on("device_host") cannot reach CPU kernels from a {platform} program. '
                "Put the operands on a CPU device instead"
            )
            return Choice("cpu", refusal, refusal=refusal)

        def select(types: Sequence[Any]) -> Choice:
            target = Target.of(platform, params["call"].options)
            return self._select(target, tree.unflatten(types), **params)

        mesh = mesh_of(avals)
        if mesh.empty or not self._partition:
            return select(avals)
        results = self._result_avals(*avals, tree=tree, out_specs=out_specs, **params)
        division = self._partition(tree.unflatten(avals), **params)
        choice, *others = map(select, partitioning.possible_shards(division, avals, results, mesh))
        if mesh.manual_axes and division.letters and device_count(mesh, mesh.auto_axes) > 1:
            remark = (
                f"inside a shard_map, gathers any operand that the Auto axes {list(mesh.auto_axes)}"
                " split: make them Explicit, or add them to the shard_map's axis_names"
            )
            return dataclasses.replace(choice, reason=f"{choice.reason}; {remark}")
        for other in others:
            if other.kernel != choice.kernel:
                doubt = "the compiler shards Auto axes later, and may leave a shard that takes"
                reason = f"{choice.reason}; not certain, since {doubt} the {other.reason}"
                return dataclasses.replace(choice, reason=reason)
        return choice

    def stacked(self) -> "Primitive":
        """A primitive that runs this one on each index of a leading axis that all operands have.

        Unlike a loop round this one, it lets the compiler split that axis. It has no derivative.
        """

        def one(types: Any) -> Any:
            return jax.tree.map(lambda t: jax.ShapeDtypeStruct(t.shape[1:], t.dtype), types)

        def results(operands: Any, **params: Any) -> Types:
            count = operands[0].shape[0]
            types = self._results(one(operands), **params)
            return [jax.ShapeDtypeStruct((count, *t.shape), t.dtype) for t in types]

        def select(target: Target, operands: Any, **params: Any) -> Choice:
            choice = self._select(target, one(operands), **params)
            return dataclasses.replace(choice, reason=f"{choice.reason}; in a loop over the batch")

        def run(choice: Choice, types: Types, operands: Any, **params: Any) -> Any:
            return jax.lax.map(lambda xs: self._run(choice, one(types), xs, **params), operands)

        def partition(operands: Any, **params: Any) -> Partitioning:
            types = self._results(one(operands), **params)
            return self._partitioning(one(operands), types, **params).stacked()

        name = f"{self.name}_stacked"
        return Primitive(name, results=results, select=select, run=run, partition=partition)

    def _partitioning(self, operands: Any, results: Sequence[Any], **params: Any) -> Partitioning:
        if self._partition:
            return self._partition(operands, **params)
        return Partitioning.whole(operands, results)

    def _result_avals(self, *avals: Any, tree: Any, out_specs: Any, **params: Any) -> list[Any]:
        operands, mesh = tree.unflatten(avals), mesh_of(avals)
        results = self._results(operands, **params)
        if out_specs is None:
            division = self._partitioning(operands, results, **params)
            shardings = partitioning.infer_shardings(division, avals, mesh)
        else:
            shardings = [jax.NamedSharding(mesh, spec) for spec in out_specs]
        # A type without the operands' varying axes would let shard_map return one shard for all.
        manual_axis_type = jax.sharding.ManualAxisType(varying=varying_axes(avals))
        return [
            jax.core.ShapedArray(t.shape, t.dtype, sharding=s, manual_axis_type=manual_axis_type)
            for t, s in zip(results, shardings, strict=True)
        ]

    def _jvp(self, primals: Any, tangents: Any, *, tree: Any, **params: Any) -> tuple[Any, Any]:
        if self._jvp_rule is None:
            refuse_derivative(params["call"])
        operands, tangents = tree.unflatten(primals), tree.unflatten(_without_zeros(tangents))
        results, tangents = self._jvp_rule(operands, tangents, **params)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
            for result, tangent in zip(results, tangents, strict=True)
        ]

    def _transpose(
        self, cotangents: Any, *arrays: Any, tree: Any, call: Call, out_specs: Any, **params: Any
    ) -> list[Any]:
        assert self._transpose_rule is not None
        operands, cotangents = tree.unflatten(arrays), _without_zeros(cotangents)
        if all(cotangent is None for cotangent in cotangents):
            return [None] * len(arrays)
        named = self._transpose_rule(cotangents, operands, call=call.backward(), **params)
        gradients: list[Any] = []
        for name, field in zip(operands._fields, tree.children(), strict=True):
            gradients += (
                field.flatten_up_to(named[name]) if name in named else [None] * field.num_leaves
            )
        return gradients

    def _batch(
        self, axis_data: Any, arrays: Any, dims: Any, *, tree: Any, call: Call, **params: Any
    ) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
        if all(dim is None for dim in dims):
            outputs = self(tree.unflatten(arrays), call=call, **params)
            return outputs, [None] * len(outputs)
        named = tree.unflatten(arrays), tree.unflatten(dims)
        if self._batch_rule and (done := self._batch_rule(axis_data, *named, call=call, **params)):
            return done

        def loop(*arrays: jax.Array) -> Sequence[jax.Array]:
            def step(slices: dict[int, jax.Array]) -> Sequence[jax.Array]:
                operands = tree.unflatten(slices.get(i, x) for i, x in enumerate(arrays))
                return self(operands, call=call.in_loop(), **params)

            return jax.lax.map(step, {i: x for i, x in enumerate(arrays) if dims[i] is not None})

        arrays = [
            x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(arrays, dims, strict=True)
        ]
        if axes := axis_data.explicit_mesh_axis:  # Each device loops over its share of the batch.
            loop = partitioning.over_batch(loop, axes, dims, mesh_of(map(jax.typeof, arrays)))
        outputs = loop(*arrays)
        return outputs, [0] * len(outputs)

    def _lower(
        self, platform: str | None, ctx: Any, *values: Any, tree: Any, out_specs: Any, **params: Any
    ) -> Any:
        if platform is None or versions.current_compute_type() == "device_host":
            # JAX picks the CPU's rule for host offloading, whatever the program is for.
            platforms = ctx.platforms or ctx.module_context.platforms
            platform = next((p for p in platforms if p != "cpu"), "cpu")
        call = params["call"]
        # Refusals and fallbacks do not depend on the shard, and read best outside the compiler.
        announce(
            self.choose(platform, ctx.avals_in, tree=tree, out_specs=out_specs, **params), call
        )
        target = Target.of(platform, call.options)
        annotations = versions.current_compute_type(), ctx.jaxpr_eqn_ctx.xla_metadata

        def run_here(results: Types, operands: Any) -> Sequence[jax.Array]:
            # The partitioner calls this during compilation, outside every context of the caller's.
            # JAX's strict modes are there to check the caller's code, and not what it lowers to.
            with (
                versions.annotations(*annotations),
                versions.without_axes_of_vmaps(),
                jax.numpy_rank_promotion("allow"),
                jax.numpy_dtype_promotion("standard"),
            ):
                choice = self._select(target, jax.tree.map(jax.typeof, operands), **params)
                return self._run(choice, results, operands, **params)

        division = self._partitioning(tree.unflatten(ctx.avals_in), ctx.avals_out, **params)
        run = partitioning.partition(run_here, division, ctx, call)

        # Varying axes have done their work by now, and `run` need not keep track of them.
        invariant = jax.sharding.ManualAxisType()
        local = versions.with_program_mesh(ctx, mesh_of(ctx.avals_in)).replace(
            avals_in=[aval.update(manual_axis_type=invariant) for aval in ctx.avals_in]
        )
        results = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in ctx.avals_out]
        outputs = mlir.lower_fun(lambda *xs: run(results, tree.unflatten(xs)))(local, *values)
        ctx.set_tokens_out(local.tokens_out)
        return outputs


def sum_of(terms: Sequence[jax.Array]) -> jax.Array | None:
    """The sum of a tangent's terms, or None for a zero."""
    return functools.reduce(jnp.add, terms) if terms else None


def _without_zeros(tangents: Sequence[Any]) -> list[Any]:
    return [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]


def _summed(array: Any) -> Any:
    """Completes the sum that an unreduced sharding leaves pending."""
    sharding = jax.typeof(array).sharding
    if not sharding.spec.unreduced:
        return array
    return jax.reshard(array, sharding.update(spec=PartitionSpec(*sharding.spec.partitions)))
