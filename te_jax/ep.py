"""Expert parallelism inside the caller's own `shard_map`: tokens to the experts' ranks and back."""

from te_jax._src.ops.ep_dispatch import combine, dispatch

__all__ = ["combine", "dispatch"]
