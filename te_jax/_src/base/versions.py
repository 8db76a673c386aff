"""Every difference between the supported JAX versions, and every private JAX name we use."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax._src import compute_on as _compute_on
from jax._src import config as _config
from jax._src import dispatch as _dispatch
from jax._src import mesh as _mesh
from jax._src import sharding_impls as _sharding_impls
from jax._src import source_info_util as _source_info_util
from jax._src import xla_metadata as _xla_metadata
from jax._src.interpreters import mlir as _mlir
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.lax import lax as _lax
from jax.experimental import compute_on as _public_compute_on

T = TypeVar("T")

OLDEST_JAX = (0, 10, 2)
NEWEST_TESTED_JAX = (0, 12, 1)


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


if jax.__version_info__ < OLDEST_JAX:
    raise ImportError(
        f"te_jax needs jax {dotted(OLDEST_JAX)} or later, but jax {jax.__version__} is installed."
    )

# In 0.10 the name `compute_on` is an incompatible context manager.
_COMPUTE_ON = "compute_on" if jax.__version_info__ >= (0, 11) else "compute_on2"

canonicalize_precision = _lax.canonicalize_precision
canonicalize_sharding = _sharding_impls.canonicalize_sharding
is_user_filename = _source_info_util.is_user_filename
ragged_dot_p = _lax.ragged_dot_general_p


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
    with (
        _compute_on.extend_compute_type(compute_type),
        _xla_metadata.set_xla_metadata(**(xla_metadata or {})),
    ):
        yield


def apply_primitive(primitive: Any, *operands: Any, **params: Any) -> Any:
    """Compiles and runs one primitive: its eager implementation, also under `disable_jit`."""
    return _dispatch.apply_primitive(primitive, *operands, **params)


def require_devices_during_lowering(primitive: Any) -> None:
    """Lets the primitive's lowering rule use `custom_partitioning`."""
    _dispatch.prim_requires_devices_during_lowering.add(primitive)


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
    return _mesh.thread_resources.env.physical_mesh


def program_mesh(ctx: Any) -> Any:
    """The mesh by which `custom_partitioning` names shardings in a lowering context."""
    return getattr(ctx.module_context.axis_context, "abstract_mesh", None) or context_manager_mesh()


def with_program_mesh(ctx: Any, mesh: Any) -> Any:
    """Supplies that mesh. JAX finds it only in arguments' shardings, not in `jax.set_mesh`."""
    axis_context = ctx.module_context.axis_context
    if mesh.empty or not isinstance(axis_context, _sharding_impls.ShardingContext):
        return ctx
    axis_context = dataclasses.replace(axis_context, abstract_mesh=mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axis_context))


def register_dce_rule(primitive: Any, rule: Callable[[list[bool], Any], Any]) -> None:
    """Registers `rule(used_results, equation)`. From 0.12, JAX passes more between the two."""
    _partial_eval.dce_rules[primitive] = lambda used, *others: rule(used, others[-1])


def registered_lowering(primitive: Any, platform: str) -> Any:
    """The entry (`.rule`, `.inline`) that lowers one of JAX's primitives for a platform."""
    common = _mlir._lowerings[primitive]
    return _mlir._platform_specific_lowerings[platform].get(primitive, common)


def has_compute_on() -> bool:
    """Whether this JAX can put a function on a GPU stream."""
    return hasattr(_public_compute_on, _COMPUTE_ON)


def current_compute_type() -> str | None:
    """Where an enclosing `compute_on` puts what is traced now, if there is one."""
    return _config.compute_on_context_manager.value
