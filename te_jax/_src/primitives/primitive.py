"""What every te_jax primitive shares: result types, batching, lowering and a row in `explain`."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from te_jax._src.backends.choice import Choice, Target, announce
from te_jax._src.base import versions
from te_jax._src.base.call import Call
from te_jax._src.base.meshes import mesh_of
from te_jax._src.primitives import partitioning
from te_jax._src.primitives.partitioning import Split, Types


class Primitive(core.Primitive):
    """A primitive with a list of results. Call it as `primitive(*operands, call=call, **params)`.

    Each rule is also given `call` and the other parameters, which must be hashable, by keyword.

    Args:
      results: `(*operand_types)` -> a `ShapeDtypeStruct` for each result.
      select: `(target, *operand_types)` -> the `Choice` of backend. It must be pure.
      run: `(choice, result_types, *operands)` -> the results on one device, by `jax.ffi.ffi_call`
        or in plain JAX.
      split: `(*operand_types)` -> the `Split` among devices. Without it each computes everything.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        *,
        results: Callable[..., Types],
        select: Callable[..., Choice],
        run: Callable[..., Sequence[jax.Array]],
        split: Callable[..., Split] | None = None,
    ) -> None:
        super().__init__(name)
        self._results, self._select, self._run, self._split = results, select, run, split
        self.def_abstract_eval(self._result_avals)
        batching.fancy_primitive_batchers[self] = self.batch_sequentially

        # Partitioning over Auto axes needs devices, and JAX then refuses to lower for an abstract
        # mesh. So a twin with the same rules is bound wherever types tell all about the sharding.
        self._twin = self
        if split:
            versions.require_devices_during_lowering(self)
            self._twin = copy.copy(self)
            for rules in (
                ad.primitive_jvps,
                ad.primitive_transposes,
                batching.fancy_primitive_batchers,
            ):
                rules[self._twin] = functools.partial(self._apply_rule, rules)
        for primitive in {self, self._twin}:
            primitive.def_impl(functools.partial(versions.apply_primitive, primitive))
            for platform in ("cpu", "cuda", None):
                mlir.register_lowering(
                    primitive, functools.partial(self._lower, platform), platform
                )

    def __call__(
        self, *operands: Any, call: Call, out_specs: Any = None, **params: Any
    ) -> Sequence[jax.Array]:
        """Binds the primitive. `out_specs` is a tuple that overrides the inferred shardings."""
        mesh = mesh_of(map(jax.typeof, operands))
        primitive = self if mesh.empty or mesh.auto_axes else self._twin
        operands = tuple(vary_alike(*map(_summed, operands)))
        if not any(spec.unreduced for spec in out_specs or ()):
            return primitive.bind(*operands, call=call, out_specs=out_specs, **params)
        # From JAX 0.12, an ordinary primitive can neither take nor return a pending sum.
        plain = tuple(PartitionSpec(*spec.partitions) for spec in out_specs)
        outputs = primitive.bind(*operands, call=call, out_specs=plain, **params)
        return jax.reshard(outputs, [jax.NamedSharding(mesh, spec) for spec in out_specs])

    def choose(
        self, platform: str, avals_in: Sequence[Any], *, call: Call, out_specs: Any, **params: Any
    ) -> Choice:
        """The backend in a program for `platform`. Lowering acts on it and `explain` prints it."""
        if (mesh := mesh_of(avals_in)).explicit_axes:
            avals_out = self._result_avals(*avals_in, call=call, out_specs=out_specs, **params)
            split = self._split_of(avals_in, avals_out, call=call, **params)
            avals_in = partitioning.shard_types(split, avals_in, avals_out, mesh)
        if platform != "cpu" and versions.current_compute_type() == "device_host":
            # An accelerator's plugin has its own registry of host handlers, and aborts on a miss.
            refusal = (
                f'compute_on("device_host") cannot reach CPU kernels from a {platform} program. '
                "Put the operands on a CPU device instead"
            )
            return Choice("cpu", refusal, refusal=refusal)
        return self._select(Target.of(platform, call.options), *avals_in, call=call, **params)

    def batch_sequentially(
        self, axis_data: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any
    ) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
        """The default batching rule: a loop over the batch, or over this device's share of it."""
        if all(dim is None for dim in dims):
            outputs = self(*operands, **params)
            return outputs, [None] * len(outputs)
        operands = [
            x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims, strict=True)
        ]

        def loop(*operands: jax.Array) -> Sequence[jax.Array]:
            def step(slices: dict[int, jax.Array]) -> Sequence[jax.Array]:
                return self(*(slices.get(i, x) for i, x in enumerate(operands)), **params)

            return jax.lax.map(step, {i: x for i, x in enumerate(operands) if dims[i] is not None})

        if axes := axis_data.explicit_mesh_axis:
            loop = partitioning.over_batch(loop, axes, dims, mesh_of(map(jax.typeof, operands)))
        outputs = loop(*operands)
        return outputs, [0] * len(outputs)

    def _apply_rule(self, rules: Any, *args: Any, **params: Any) -> Any:
        if self not in rules:
            raise NotImplementedError(f"{params['call']} has no such derivative.")
        return rules[self](*args, **params)

    def _split_of(self, avals_in: Sequence[Any], results: Sequence[Any], **params: Any) -> Split:
        return self._split(*avals_in, **params) if self._split else Split.whole(avals_in, results)

    def _result_avals(self, *avals: Any, out_specs: Any, **params: Any) -> list[Any]:
        results = self._results(*avals, **params)
        mesh = mesh_of(avals)
        if out_specs is None:
            split = self._split_of(avals, results, **params)
            shardings = partitioning.infer_shardings(split, avals, mesh)
        else:
            shardings = [jax.NamedSharding(mesh, spec) for spec in out_specs]
        # A type without the operands' varying axes would let shard_map return one shard for all.
        manual_axis_type = jax.sharding.ManualAxisType(varying=_varying_axes(avals))
        return [
            jax.core.ShapedArray(t.shape, t.dtype, sharding=s, manual_axis_type=manual_axis_type)
            for t, s in zip(results, shardings, strict=True)
        ]

    def _lower(
        self, platform: str | None, ctx: Any, *values: Any, out_specs: Any, **params: Any
    ) -> Any:
        if platform is None or versions.current_compute_type() == "device_host":
            # JAX picks the CPU's rule for host offloading, whatever the program is for.
            platforms = ctx.platforms or ctx.module_context.platforms
            platform = next((p for p in platforms if p != "cpu"), "cpu")
        choice = self.choose(platform, ctx.avals_in, out_specs=out_specs, **params)
        announce(choice, params["call"])

        annotations = versions.current_compute_type(), ctx.jaxpr_eqn_ctx.xla_metadata

        def run_here(results: Types, *operands: jax.Array) -> Sequence[jax.Array]:
            # The partitioner calls this during compilation, outside every context of the caller's.
            with versions.annotations(*annotations):
                return self._run(choice, results, *operands, **params)

        split = self._split_of(ctx.avals_in, ctx.avals_out, **params)
        run = partitioning.partition(run_here, split, ctx, params["call"])

        # Varying axes have done their work by now, and `run` need not keep track of them.
        invariant = jax.sharding.ManualAxisType()
        local = versions.with_program_mesh(ctx, mesh_of(ctx.avals_in)).replace(
            avals_in=[aval.update(manual_axis_type=invariant) for aval in ctx.avals_in]
        )
        results = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in ctx.avals_out]
        outputs = mlir.lower_fun(lambda *operands: run(results, *operands))(local, *values)
        ctx.set_tokens_out(local.tokens_out)
        return outputs


def vary_alike(*arrays: Any) -> list[Any]:
    """Inside `shard_map`, makes each array vary over every axis that any of them varies over.

    The cast's transpose is the sum that a replicated operand's gradient needs, so a `custom_vjp`
    function takes its arguments through this too.
    """
    avals = [jax.typeof(x) for x in arrays]
    wanted = _varying_axes(avals)
    missing = [tuple(sorted(wanted - aval.manual_axis_type.varying, key=str)) for aval in avals]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(arrays, missing, strict=True)
    ]


def _summed(array: Any) -> Any:
    """Completes the sum that an unreduced sharding leaves pending."""
    sharding = jax.typeof(array).sharding
    if not sharding.spec.unreduced:
        return array
    return jax.reshard(array, sharding.update(spec=PartitionSpec(*sharding.spec.partitions)))


def _varying_axes(avals: Sequence[Any]) -> frozenset[Any]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
