"""The shapes of an exchange of tokens, and the itinerary that says where each row goes."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """What is static about an exchange. It is the same for both transports.

    A token travels once to each rank that owns one of its experts. The rows for one rank form a
    segment of the send buffer, in token order, and land as a segment of its receive buffer.

    Attributes:
      mesh_size: The devices of the whole mesh.
      tokens: On each rank.
      capacity: The slots that a rank's experts have room for.
      drops: Whether slots past the capacity stay behind.
    """

    axis_name: Hashable
    ranks: int
    mesh_size: int = 1
    experts_per_rank: int
    tokens: int
    top_k: int
    capacity: int
    drops: bool

    @property
    def worst_case(self) -> int:
        """The slots of a rank to which every token is routed every time."""
        return self.ranks * self.tokens * self.top_k

    @property
    def max_slots(self) -> int:
        """The most slots that can arrive."""
        return min(self.capacity, self.worst_case) if self.drops else self.worst_case

    @property
    def max_rounds(self) -> int:
        return -(-self.max_slots // self.capacity) if self.max_slots else 1

    @property
    def strided(self) -> bool:
        """Whether each segment has room for all tokens, so `all_to_all` can move the buffer whole.

        Where that would take more rows than the capacity, each segment follows the one before.
        """
        return self.ranks * self.tokens <= self.capacity

    @property
    def pass_rows(self) -> int:
        """The rows of each segment that the padded transport moves at a time."""
        return min(self.tokens, -(-self.capacity // self.ranks))

    @property
    def copies(self) -> int:
        """The most ranks to which one token travels."""
        return min(self.ranks, self.top_k)

    @property
    def send_rows(self) -> int:
        return self.tokens * (self.ranks if self.strided else self.copies)

    @property
    def receive_rows(self) -> int:
        return min(self.ranks * self.tokens, self.max_slots)


class Itinerary(NamedTuple):
    """One rank's part in an exchange, for both directions. All are int32.

    Attributes:
      rows: [T, copies]. A token's rows in the send buffer, each named once; otherwise -1.
      sent: [3, ranks]. The send buffer's segments: their offsets, their sizes, and the offsets of
        the same rows in the peers' buffers.
      received: [3, ranks]. The same for the receive buffer.
      sizes: [ranks, ranks]. The rows that each rank sends to each.
    """

    rows: jax.Array
    sent: jax.Array
    received: jax.Array
    sizes: jax.Array
