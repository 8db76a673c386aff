"""The steps of an expert-parallel exchange. Unlike TransformerEngine's, they are differentiable.

Arrays are global. Those that a rank receives have a leading axis of one entry a rank.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from te_jax._src.core import checks
from te_jax._src.core.call import Call
from te_jax._src.core.checks import check_integer
from te_jax.compat import _alignment, _exchange, _missing
from te_jax.compat._ranks import Ranks

__all__ = [
    "EpConfig",
    "EpLayerConfig",
    "ep_combine_fwd",
    "ep_dispatch_fwd",
    "ep_prepare",
    "ep_prepare_and_dispatch_fwd",
    "get_ep_config",
]

__getattr__ = _missing.getattr_of(__name__)

_INT32 = 2  # In TransformerEngine's numbering of dtypes.


@dataclasses.dataclass(frozen=True)
class EpConfig:
    """What `ep_bootstrap` was told. `num_ep_groups` is the size of the dp or fsdp axis."""

    world_size: int
    rank: int
    ep_size: int
    num_ep_groups: int
    num_experts: int
    num_local_experts: int
    max_tokens_per_rank: int
    recv_capacity_per_rank: int
    hidden_dim: int
    drop_on_overflow: bool = False


@dataclasses.dataclass(frozen=True)
class EpLayerConfig:
    """One layer's experts a token, and the multiple of rows to which each expert is padded.

    `topk_idx_dtype` is ignored: the ids may have any integer dtype.
    """

    top_k: int
    dispatch_output_per_expert_alignment: int = 0
    topk_idx_dtype: int = _INT32

    def __post_init__(self) -> None:
        check_integer("top_k", self.top_k, 1, checks.MAX_TOP_K)
        alignment = self.dispatch_output_per_expert_alignment
        check_integer("dispatch_output_per_expert_alignment", alignment, 0, checks.MAX_ROWS)


# Part of the jit cache key, so a new bootstrap needs no cache to be cleared.
bootstrapped = jax.make_user_context(None)


def get_ep_config() -> EpConfig:
    """What `ep_bootstrap` was last told."""
    config: EpConfig | None = bootstrapped.value
    if config is None:
        raise RuntimeError("Expert parallelism is not set up; call ep_bootstrap first.")
    return config


def _describe(cfg: EpLayerConfig, capacity: int) -> _exchange.Exchange:
    check_integer("recv_capacity_per_rank", capacity, 1)
    config, ranks = get_ep_config(), Ranks.of_resource()
    if ranks.ep_size != config.ep_size:
        raise ValueError(
            f"The ep axis has {ranks.ep_size} ranks, but ep_bootstrap saw {config.ep_size}."
        )
    alignment = max(int(cfg.dispatch_output_per_expert_alignment), 1)
    return _exchange.Exchange(ranks, config.num_experts, int(cfg.top_k), alignment, int(capacity))


def _check_handle(handle_mem: jax.Array, tokens: int, exchange: _exchange.Exchange) -> None:
    """Raises unless the handle was prepared for this many tokens in all."""
    slots = handle_mem.size // _exchange.HANDLE_BYTES_PER_SLOT
    if slots != tokens * exchange.top_k:
        raise ValueError(
            f"handle_mem was prepared for {slots // exchange.top_k} tokens over all ranks, "
            f"not {tokens}."
        )


def ep_prepare(cfg: EpLayerConfig, topk_idx: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Plans the exchange of the tokens whose experts are `topk_idx` [...,k].

    Returns:
      token_counts [ranks,local experts]: each expert's rows, with padding, cut at the capacity.
      total_recv_tokens [ranks,1]: the rows that each rank would need to drop nothing.
      handle_mem: opaque bytes for `ep_dispatch_fwd` and `ep_combine_fwd`.
    """
    call, config = Call.here("ep_prepare"), get_ep_config()
    exchange = _describe(cfg, config.recv_capacity_per_rank)
    topk_idx = checks.as_int32("topk_idx", topk_idx)
    tokens = exchange.ranks.tokens_per_rank("topk_idx", topk_idx) * config.ep_size
    if topk_idx.shape[-1] != cfg.top_k:
        raise ValueError(
            f"topk_idx must have shape [..., {cfg.top_k}]; got {list(topk_idx.shape)}."
        )
    most_rows = tokens * exchange.top_k + config.num_local_experts * (exchange.alignment - 1)
    checks.check_limit("rows on a rank, with their padding,", most_rows, checks.MAX_ROWS)
    find_bad_id = functools.partial(checks.find_bad_id, "topk_idx", config.num_experts)
    with exchange.ranks.as_current():  # Every rank must raise, or the others would wait for it.
        topk_idx = checks.check_values(call, find_bad_id, topk_idx)
    return _exchange.prepare(topk_idx, exchange)


def ep_dispatch_fwd(
    cfg: EpLayerConfig,
    handle_mem: jax.Array,
    topk_idx: jax.Array,
    tokens: jax.Array,
    topk_weights: jax.Array,
    recv_capacity_per_rank: int,
) -> tuple[jax.Array, jax.Array]:
    """Sends tokens [...,H] and their weights [...,k] to their experts' ranks.

    Returns:
      recv_tokens [ranks,capacity,H], by expert, with zeros for padding.
      recv_topk_weights [ranks,capacity] in float32, likewise.
    """
    config, exchange = get_ep_config(), _describe(cfg, recv_capacity_per_rank)
    if recv_capacity_per_rank != config.recv_capacity_per_rank:
        raise ValueError(
            f"recv_capacity_per_rank is {recv_capacity_per_rank}, but ep_bootstrap was given "
            f"{config.recv_capacity_per_rank}; they must be equal."
        )
    topk_idx = checks.as_int32("topk_idx", topk_idx)
    tokens = checks.as_float("tokens", tokens)
    topk_weights = checks.as_float("topk_weights", topk_weights)
    ranks = exchange.ranks
    tokens_per_rank = ranks.tokens_per_rank("tokens", tokens)
    _check_handle(handle_mem, tokens_per_rank * ranks.count, exchange)
    if topk_weights.shape != topk_idx.shape:
        raise ValueError(
            f"topk_weights must have topk_idx's shape {list(topk_idx.shape)}; "
            f"got {list(topk_weights.shape)}."
        )
    worst_case = _alignment.worst_case_rows(
        tokens_per_rank * ranks.ep_size,
        exchange.top_k,
        config.num_local_experts,
        exchange.alignment,
    )
    if not config.drop_on_overflow and recv_capacity_per_rank < worst_case:
        handle_mem = _exchange.refuse_overflow(handle_mem, exchange)
    return _exchange.dispatch(handle_mem, tokens, topk_weights, exchange)


def ep_prepare_and_dispatch_fwd(
    cfg: EpLayerConfig,
    topk_idx: jax.Array,
    tokens: jax.Array,
    topk_weights: jax.Array,
    recv_capacity_per_rank: int,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]:
    """`ep_dispatch_fwd`'s two results, and then `ep_prepare`'s three."""
    token_counts, total_recv_tokens, handle_mem = ep_prepare(cfg, topk_idx)
    received = ep_dispatch_fwd(
        cfg, handle_mem, topk_idx, tokens, topk_weights, recv_capacity_per_rank
    )
    return *received, token_counts, total_recv_tokens, handle_mem


def ep_combine_fwd(
    cfg: EpLayerConfig,
    handle_mem: jax.Array,
    expert_out: jax.Array,
    num_local_tokens: int | tuple[int, ...],
    out_partition_spec: Sequence[Any] | None = None,
) -> jax.Array:
    """Sums each token's rows of `expert_out` [ranks,capacity,H], with no weights.

    Despite its name, `num_local_tokens` is the leading shape of the global result.
    """
    exchange = _describe(cfg, get_ep_config().recv_capacity_per_rank)
    ranks = exchange.ranks
    expert_out = checks.as_array("expert_out", expert_out)
    checks.check_shape(
        "expert_out", expert_out, "ranks capacity H", ranks=ranks.count, capacity=exchange.capacity
    )
    leading = num_local_tokens if isinstance(num_local_tokens, tuple) else (int(num_local_tokens),)
    _check_handle(handle_mem, math.prod(leading), exchange)
    result = _exchange.combine(handle_mem, expert_out, leading, exchange)
    if out_partition_spec is None:
        return result
    return ranks.place(result, PartitionSpec(*out_partition_spec))
