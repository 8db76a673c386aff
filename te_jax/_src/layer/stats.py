"""What a layer reports beside its output."""

import dataclasses

import jax

from te_jax._src.core.pytrees import register_with_optional_last


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RoutingRecord:
    """Each token's routing, with x's leading axes.

    Attributes:
      expert_ids: [..., k] int32, which `moe` can replay; -1 for a masked token.
      weights: [..., k] float32; 0 for a masked token.
      logits: [..., E] float32, with any router bias; 0 for a masked token.
    """

    expert_ids: jax.Array
    weights: jax.Array
    logits: jax.Array


@register_with_optional_last
@dataclasses.dataclass(frozen=True)
class MoEStats:
    """What a layer reports beside its output, over all real tokens.

    Attributes:
      balance_loss: As in `Routing`, unscaled.
      z_loss: As in `Routing`, unscaled.
      counts: [E] int32, the slots routed to each expert.
      dropped: The int32 count of slots left out; 0 unless `ExpertParallel` has `overflow="drop"`.
      routing: With `return_routing=True`, each token's; otherwise None.
    """

    balance_loss: jax.Array
    z_loss: jax.Array
    counts: jax.Array
    dropped: jax.Array
    routing: RoutingRecord | None = None
