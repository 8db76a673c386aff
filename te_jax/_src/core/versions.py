"""Every difference between the supported JAX versions, and every private JAX name we use.

A private name is looked up when it is needed, so a JAX without it loses only what depends on it.
"""

import contextlib
import dataclasses
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.extend
import numpy as np
from jax.experimental import compute_on as _public_compute_on
from jax.experimental import xla_metadata as _xla_metadata
from jax.interpreters import mlir, partial_eval

T = TypeVar("T")

OLDEST_JAX = (0, 10, 2)
NEWEST_TESTED_JAX = (0, 12, 2)


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


if jax.__version_info__ < OLDEST_JAX:
    raise ImportError(
        f"te_jax needs jax {dotted(OLDEST_JAX)} or later, but jax {jax.__version__} is installed."
    )

# In 0.10 the name `compute_on` is an incompatible context manager.
_COMPUTE_ON = "compute_on" if jax.__version_info__ >= (0, 11) else "compute_on2"

# 0.10 falls back from its ragged kernel unasked. Later versions raise unless a flag allows that.
RAGGED_FALLS_BACK_UNASKED = jax.__version_info__ < (0, 11)
# On a GPU, 0.10 copies what a conditional passes through unchanged.
SKIPPED_BRANCH_COPIES = jax.__version_info__ < (0, 11)

_NEED_DEVICES = "dispatch:prim_requires_devices_during_lowering"


class MissingFromJax(RuntimeError):
    """The installed JAX lacks a private name that one feature depends on."""


def _private(name: str, feature: str) -> Any:
    """The object "module:attribute" under `jax._src`, without which `feature` cannot work."""
    try:
        return pkgutil.resolve_name(f"jax._src.{name}")
    except (ImportError, AttributeError) as error:
        raise MissingFromJax(
            f"te_jax needs jax._src.{name.replace(':', '.')} for {feature}, but jax "
            f"{jax.__version__} lacks it. The newest tested jax is {dotted(NEWEST_TESTED_JAX)}."
        ) from error


def canonicalize_precision(precision: Any) -> Any:
    """None, a pair of `Precision`s or an algorithm. None defers to JAX's default precision."""
    if precision is None and jax.config.jax_default_matmul_precision is None:
        return None
    if isinstance(precision, jax.lax.Precision):
        return precision, precision
    return _private("lax.lax:canonicalize_precision", "choosing a precision")(precision)


def canonicalize_sharding(sharding: Any, op: str) -> Any:
    """The `NamedSharding` or None that `op`'s `out_sharding` means, checked as JAX checks it."""
    if sharding is None:
        return None
    return _private("sharding_impls:canonicalize_sharding", "out_sharding")(sharding, op)


def is_user_filename(filename: str) -> bool:
    """Whether a file is known to lie outside JAX and the libraries that hide their frames."""
    with contextlib.suppress(MissingFromJax):  # A source line is not worth failing a call for.
        return _private("source_info_util:is_user_filename", "source lines")(filename)
    return False


def ragged_dot_p() -> Any:
    return _private("lax.lax:ragged_dot_general_p", "replace_ragged_dot")


def compute_on(compute_type: str, thunk: Callable[[], T]) -> T:
    """Returns `thunk()`, computed on "device_host" or a stream such as "gpu_stream:collective".

    JAX abstract-evaluates every argument of the function that it wraps, so this takes a thunk,
    which can close over arrays and static configuration alike.
    """
    wrap = getattr(_public_compute_on, _COMPUTE_ON)
    return wrap(thunk, compute_type=compute_type, out_memory_spaces=jax.memory.Space.Device)()


@contextlib.contextmanager
def annotations(compute_type: str | None, xla_metadata: dict[str, Any] | None) -> Iterator[None]:
    """Re-enters the `compute_on` and metadata contexts in which an equation was traced."""
    with contextlib.ExitStack() as stack:
        if compute_type is not None:
            extend = _private("compute_on:extend_compute_type", "calls inside compute_on")
            stack.enter_context(extend(compute_type))
        stack.enter_context(_xla_metadata.set_xla_metadata(**(xla_metadata or {})))
        yield


def require_devices_during_lowering(primitive: Any) -> None:
    """Lets the primitive's lowering rule use `custom_partitioning`."""
    with contextlib.suppress(MissingFromJax):  # This runs at import; `_partitionable` reports it.
        _private(_NEED_DEVICES, "Auto axes").add(primitive)


def _partitionable(mesh: Any) -> Any:
    """The same mesh, or an error if this JAX does not let us split work over its Auto axes."""
    if mesh.size > 1 and mesh.auto_axes:
        _private(_NEED_DEVICES, "meshes with Auto axes")
    return mesh


def require_devices_while(condition: Callable[[], bool], primitive: Any) -> None:
    """The same for one of JAX's primitives, which stays untouched while `condition` is false."""

    class Entry:
        def __hash__(self) -> int:
            return hash(primitive)

        def __eq__(self, other: object) -> bool:
            return other is primitive and condition()

    require_devices_during_lowering(Entry())


def context_manager_mesh() -> jax.sharding.Mesh:
    """The mesh of an enclosing `with mesh:`, which is empty if there is none."""
    with contextlib.suppress(MissingFromJax):  # JAX has deprecated `with mesh:`.
        return _private("mesh:thread_resources", "`with mesh:`").env.physical_mesh
    return jax.sharding.Mesh(np.empty((), object), ())


def program_mesh(ctx: Any) -> Any:
    """The mesh by which `custom_partitioning` names shardings in a lowering context."""
    mesh = getattr(ctx.module_context.axis_context, "abstract_mesh", None)
    return _partitionable(mesh or context_manager_mesh())


def with_program_mesh(ctx: Any, mesh: Any) -> Any:
    """Supplies that mesh. JAX finds it only in arguments' shardings, not in `jax.set_mesh`."""
    axis_context = ctx.module_context.axis_context
    if mesh.empty or not isinstance(axis_context, mlir.ShardingContext):
        return ctx
    axis_context = dataclasses.replace(axis_context, abstract_mesh=_partitionable(mesh))
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axis_context))


def register_dce_rule(primitive: Any, rule: Callable[[list[bool], Any], Any]) -> None:
    """Registers `rule(used_results, equation)`. From 0.12, JAX passes more between the two."""
    partial_eval.dce_rules[primitive] = lambda used, *others: rule(used, others[-1])


def registered_lowering(primitive: Any, platform: str) -> Any:
    """The entry (`.rule`, `.inline`) that lowers one of JAX's primitives for a platform."""
    common = _private("interpreters.mlir:_lowerings", "replace_ragged_dot")
    specific = _private("interpreters.mlir:_platform_specific_lowerings", "replace_ragged_dot")
    return specific[platform].get(primitive, common[primitive])


def bound_axis_names() -> Any:
    """The axes of every enclosing `pmap`, `shard_map` and named `vmap`."""
    return jax.extend.core.unsafe_get_axis_names_DO_NOT_USE()


def distributed_state() -> Any:
    """What `jax.distributed.initialize` set up, with the client of the coordinator."""
    return _private("distributed:global_state", "checking several processes")


def axes_of_vmaps() -> tuple[str, ...]:
    """The mesh axes that split the batch of an enclosing `vmap`."""
    with contextlib.suppress(MissingFromJax):  # Every lowering asks, and few are inside one.
        environment = _private("core:trace_ctx", "pipelines").axis_env
        return tuple(sorted({*environment.spmd_axis_names, *environment.explicit_mesh_axis_names}))
    return ()


@contextlib.contextmanager
def without_axes_of_vmaps() -> Iterator[None]:
    """Hides those axes, which JAX would keep from a `shard_map` and add to any inner `vmap`."""
    with contextlib.ExitStack() as stack:
        if axes_of_vmaps():
            context = _private("core:trace_ctx", "pipelines")
            stack.callback(context.set_axis_env, context.axis_env)
            context.set_axis_env(type(context.axis_env)(context.axis_env.axis_sizes))
        yield


def current_compute_type() -> str | None:
    """Where an enclosing `compute_on` puts what is traced now, if there is one."""
    with contextlib.suppress(MissingFromJax):  # Every lowering asks, and few are inside one.
        return _private("config:compute_on_context_manager", "calls inside compute_on").value
    return None
