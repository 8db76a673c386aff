"""What a layer reports beside its output."""

import dataclasses
from typing import Any

import jax
from jax.tree_util import GetAttrKey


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


@jax.tree_util.register_pytree_with_keys_class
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

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[()]]:
        """An absent `routing` is no child, since Orbax would then miss it in older checkpoints."""
        names = [field.name for field in dataclasses.fields(self)]
        names = names[:-1] if self.routing is None else names
        return [(GetAttrKey(name), getattr(self, name)) for name in names], ()

    @classmethod
    def tree_unflatten(cls, _: tuple[()], children: Any) -> "MoEStats":
        return cls(*children)
