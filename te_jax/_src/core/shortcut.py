"""Lets one kernel stand in for several steps, wherever they are neither differentiated nor batched.

The platform is known only at lowering, so a primitive carries the steps along. A derivative or a
`vmap` replaces it with them, and so does lowering for a target that lacks the kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla

from te_jax._src.core import versions
from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, Target, announce


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shortcut:
    """Call it as `shortcut(settings, call, operands)`, on one device's pytree of operands.

    Attributes:
      name: Its step in `explain`.
      steps: `(settings, operands)` -> a pytree. It must close over no array.
      kernel: The same by one FFI call.
      select: `(target, call)` -> the kernel's `Choice`, or None for the steps. It must be pure.
    """

    name: str
    steps: Callable[[Any, Any], Any] = dataclasses.field(repr=False)
    kernel: Callable[[Any, Any], Any] = dataclasses.field(repr=False)
    select: Callable[[Target, Call], Choice | None] = dataclasses.field(repr=False)

    def __call__(self, settings: Hashable, call: Call, operands: Any) -> Any:
        return _bind(self, settings, call, operands)

    def choose(self, platform: str, call: Call) -> Choice | None:
        if versions.current_compute_type() == "device_host":
            return None
        return self.select(Target.of(platform, call.options), call)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _bind(shortcut: Shortcut, settings: Hashable, call: Call, operands: Any) -> Any:
    arrays, tree = jax.tree.flatten(operands)
    steps = functools.partial(shortcut.steps, settings)
    jaxpr, results = jax.make_jaxpr(steps, return_shape=True)(operands)
    params = {"jaxpr": jaxpr, "shortcut": shortcut, "call": call, "source": (settings, tree)}
    return jax.tree.unflatten(jax.tree.structure(results), shortcut_p.bind(*arrays, **params))


def _take_steps(*arrays: Any, jaxpr: Any, **_: Any) -> Sequence[jax.Array]:
    return core.jaxpr_as_fun(jaxpr)(*arrays)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def function(moved: dict[int, Any]) -> Sequence[jax.Array]:
        return _take_steps(*(moved.get(i, x) for i, x in enumerate(primals)), **params)

    results, changes = jax.jvp(function, [{i: primals[i] for i in moving}], [moving])
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if change.dtype == jax.float0 else change
        for result, change in zip(results, changes, strict=True)
    ]


def _batch(axis_data: Any, arrays: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
    count = len(params["jaxpr"].out_avals)
    if all(dim is None for dim in dims):
        return shortcut_p.bind(*arrays, **params), [None] * count
    options = {"axis_name": axis_data.name, "spmd_axis_name": axis_data.spmd_name}
    steps = functools.partial(_take_steps, **params)
    return jax.vmap(steps, tuple(dims), **options)(*arrays), [0] * count


def _lower_for_cuda(ctx: Any, *values: Any, **params: Any) -> Any:
    shortcut, call, (settings, tree) = params["shortcut"], params["call"], params["source"]
    choice = shortcut.choose("cuda", call)
    if choice is None:
        return mlir.lower_fun(_take_steps)(ctx, *values, **params)
    announce(choice, call)
    annotations = versions.current_compute_type(), ctx.jaxpr_eqn_ctx.xla_metadata

    def run(*arrays: jax.Array) -> list[jax.Array]:
        with (
            versions.annotations(*annotations),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return jax.tree.leaves(shortcut.kernel(settings, tree.unflatten(arrays)))

    invariant = jax.sharding.ManualAxisType()
    local = ctx.replace(avals_in=[aval.update(manual_axis_type=invariant) for aval in ctx.avals_in])
    outputs = mlir.lower_fun(run)(local, *values)
    ctx.set_tokens_out(local.tokens_out)
    return outputs


shortcut_p = core.Primitive("te_shortcut")
shortcut_p.multiple_results = True
shortcut_p.def_impl(functools.partial(xla.apply_primitive, shortcut_p))
shortcut_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(shortcut_p, mlir.lower_fun(_take_steps))
mlir.register_lowering(shortcut_p, _lower_for_cuda, "cuda")
ad.primitive_jvps[shortcut_p] = _jvp
batching.fancy_primitive_batchers[shortcut_p] = _batch
