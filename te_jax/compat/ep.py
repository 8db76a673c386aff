"""Expert parallelism on global arrays, under a mesh and a `global_shard_guard`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_jax._src.core.checks import MAX_GROUPS, MAX_ROWS, check_integer
from te_jax.compat import _missing
from te_jax.compat._ranks import Ranks
from te_jax.compat.cpp_extensions import ep as steps
from te_jax.compat.cpp_extensions.ep import EpLayerConfig, ep_prepare

__all__ = [
    "EpLayerConfig",
    "ep_bootstrap",
    "ep_combine",
    "ep_dispatch",
    "ep_finalize",
    "ep_prepare",
]

__getattr__ = _missing.getattr_of(__name__)


def ep_bootstrap(
    world_size: int | None,
    rank: int | None,
    num_experts: int,
    max_tokens_per_rank: int,
    recv_capacity_per_rank: int,
    hidden_dim: int,
    max_token_dtype: DTypeLike = jnp.bfloat16,
    max_num_sms: int = 0,
    drop_on_overflow: bool = False,
) -> None:
    """Records the number of experts, the capacity and what to do when it overflows.

    Nothing is allocated or communicated, so the other limits are not enforced.
    """
    del max_token_dtype, max_num_sms
    ranks = Ranks.of_resource()
    check_integer("num_experts", num_experts, 1, MAX_GROUPS)
    check_integer("recv_capacity_per_rank", recv_capacity_per_rank, 1, MAX_ROWS)
    if num_experts % ranks.ep_size:
        raise ValueError(f"{num_experts} experts do not divide among {ranks.ep_size} ranks.")
    config = steps.EpConfig(
        world_size=ranks.mesh.size if world_size is None else world_size,
        rank=jax.process_index() if rank is None else rank,
        ep_size=ranks.ep_size,
        num_ep_groups=ranks.count // ranks.ep_size,
        num_experts=int(num_experts),
        num_local_experts=int(num_experts) // ranks.ep_size,
        max_tokens_per_rank=max_tokens_per_rank,
        recv_capacity_per_rank=int(recv_capacity_per_rank),
        hidden_dim=hidden_dim,
        drop_on_overflow=bool(drop_on_overflow),
    )
    steps.bootstrapped.set_global(config)


def ep_finalize() -> None:
    """Forgets what `ep_bootstrap` recorded."""
    steps.bootstrapped.set_global(None)


def ep_dispatch(
    cfg: EpLayerConfig,
    topk_idx: jax.Array,
    tokens: jax.Array,
    topk_weights: jax.Array,
    recv_capacity_per_rank: int,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]:
    """`ep_prepare`, then `ep_dispatch_fwd`.

    Returns:
      (recv_tokens, recv_topk_weights, handle_mem, token_counts, total_recv_tokens).
    """
    rows, weights, token_counts, total_recv_tokens, handle_mem = steps.ep_prepare_and_dispatch_fwd(
        cfg, topk_idx, tokens, topk_weights, recv_capacity_per_rank
    )
    return rows, weights, handle_mem, token_counts, total_recv_tokens


def ep_combine(
    cfg: EpLayerConfig,
    handle_mem: jax.Array,
    token_counts: jax.Array,
    expert_out: jax.Array,
    num_local_tokens: int | tuple[int, ...],
    out_sharding: Sequence[Any] | None = None,
) -> jax.Array:
    """`ep_combine_fwd`. It applies no weights: multiply by `recv_topk_weights` first."""
    del token_counts
    return steps.ep_combine_fwd(cfg, handle_mem, expert_out, num_local_tokens, out_sharding)
