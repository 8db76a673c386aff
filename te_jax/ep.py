"""Expert parallelism inside the caller's own `shard_map`: tokens to the experts' ranks and back."""

from te_jax._src.ep.api import combine, dispatch

__all__ = ["combine", "dispatch"]
