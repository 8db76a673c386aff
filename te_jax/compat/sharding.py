"""Names the mesh axes that the expert-parallel functions use."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from te_jax.compat import _missing

__all__ = ["MeshResource", "global_mesh_resource", "global_shard_guard"]

__getattr__ = _missing.getattr_of(__name__)

# Part of the jit cache key, so a function is traced again under other axes.
_axes = jax.make_user_context(None)


@dataclasses.dataclass
class MeshResource:
    """The mesh axis of each kind of parallelism. Only the dp, fsdp and ep axes matter here."""

    dp_resource: str | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None
    ep_resource: str | None = None


@contextlib.contextmanager
def global_shard_guard(resource: MeshResource) -> Iterator[None]:
    """Makes `resource` the current one, in this thread."""
    with _axes(dataclasses.astuple(resource)):
        yield


def global_mesh_resource() -> MeshResource:
    """The `MeshResource` of the enclosing `global_shard_guard`."""
    if _axes.value is None:
        raise RuntimeError("No MeshResource is set; enter global_shard_guard(MeshResource(...)).")
    return MeshResource(*_axes.value)
