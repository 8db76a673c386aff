#pragma once

#include <cstdint>

#include "cc/base/host_device.h"

// Expert parallelism's problems, and the arithmetic of its itinerary, which the CPU and the GPU
// share.
//
// A token travels once to each rank that owns one of its experts. The rows for one rank form a
// segment of the sender's buffer, in token order, and land as a segment of the receiver's.
namespace te_jax::ep {

// What one rank has for another.
struct Load {
  int32_t tokens;
  int32_t slots;
};

TE_HOST_DEVICE Load operator+(Load a, Load b) { return {a.tokens + b.tokens, a.slots + b.slots}; }

// The most runs into which a rank's tokens are cut, to be counted and placed side by side.
inline constexpr int32_t kMaxRuns = 256;

// One rank's routing. Rank r owns experts [r * experts_per_rank, (r + 1) * experts_per_rank).
struct Slots {
  const int32_t* expert_ids;  // [tokens, top_k]; an id that no rank owns marks an unused slot
  int32_t tokens;
  int32_t top_k;
  int32_t ranks;
  int32_t experts_per_rank;
  int32_t runs;

  // The first token of a run, which ends where the next begins.
  TE_HOST_DEVICE int32_t RunBegin(int32_t run) const { return int64_t{tokens} * run / runs; }

  // A token has at most this many rows in the send buffer.
  TE_HOST_DEVICE int32_t Copies() const { return Min(ranks, top_k); }

  TE_HOST_DEVICE bool Owns(int32_t rank, int32_t id) const {
    return id >= rank * experts_per_rank && id < (rank + 1) * experts_per_rank;
  }

  TE_HOST_DEVICE bool Unused(int32_t id) const { return id < 0 || id >= ranks * experts_per_rank; }

  TE_HOST_DEVICE Load LoadOf(int32_t token, int32_t rank) const {
    int32_t slots = 0;
    for (int32_t j = 0; j < top_k; ++j) slots += Owns(rank, expert_ids[token * top_k + j]);
    return {slots > 0, slots};
  }
};

// loads[r, i] = what run i of this rank has for rank r.
struct Count {
  Slots slots;
  Load* loads;  // [ranks, runs]
};

// The segments of one buffer, a segment for each peer: three tables of `ranks` values in a row.
struct Segments {
  int32_t* tables;
  int32_t ranks;

  TE_HOST_DEVICE int32_t& offset(int32_t peer) const { return tables[peer]; }
  TE_HOST_DEVICE int32_t& size(int32_t peer) const { return tables[ranks + peer]; }
  // Where the same rows lie in the peer's buffer.
  TE_HOST_DEVICE int32_t& peer_offset(int32_t peer) const { return tables[2 * ranks + peer]; }
};

// Lays out both directions of the exchange from everyone's loads. Run LayOutReceiver for every
// rank, then LayOutSender for every rank, then PlaceToken for every token and rank.
struct Itinerary {
  Slots slots;
  const Load* loads;      // [sender, receiver]
  const Load* own_loads;  // [receiver, runs], as Count gave them
  const int32_t* rank;    // This rank
  int32_t capacity;       // A receiver keeps this many slots, in (sender, token, slot) order
  bool strided;           // Whether each segment has room for all tokens, or follows the one before

  // [tokens, Copies()]: a token's row in each segment, once; otherwise -1. The column is the rank's
  // if there are fewer ranks than slots, and else that of the first slot that the rank owns.
  int32_t* rows;
  Segments sent;
  Segments received;
  int32_t* sizes;     // [sender, receiver]: the rows of every segment
  int32_t* kept_ids;  // [tokens, top_k]: expert_ids, with -1 in unused and dropped slots
  int32_t* needed;    // The slots that were routed to this rank

  TE_HOST_DEVICE int32_t Me() const { return Max(0, Min(*rank, slots.ranks - 1)); }

  // Clamped, so that no sum below can overflow.
  TE_HOST_DEVICE Load Between(int32_t sender, int32_t receiver) const {
    const Load load = loads[sender * slots.ranks + receiver];
    return {Max(0, Min(load.tokens, slots.tokens)),
            Max(0, Min(load.slots, slots.tokens * slots.top_k))};
  }

  // The slots that `receiver` still has room for after those of the ranks before this one.
  TE_HOST_DEVICE int32_t Room(int32_t receiver) const {
    int32_t room = capacity;
    for (int32_t sender = 0, me = Me(); sender < me; ++sender) {
      room = Max(0, room - Between(sender, receiver).slots);
    }
    return room;
  }

  TE_HOST_DEVICE void LayOutReceiver(int32_t receiver) const {
    const int32_t me = Me();
    int32_t offset = 0;
    int32_t routed = 0;
    for (int32_t sender = 0; sender < slots.ranks; ++sender) {
      // Only the sender knows how many tokens fill the room that is left. Each has at least one
      // slot, so this many are enough, and every rank gets the same number from the loads alone.
      const Load load = Between(sender, receiver);
      const int32_t size = Min(load.tokens, Max(0, capacity - routed));
      sizes[sender * slots.ranks + receiver] = size;
      if (sender == me) {
        sent.size(receiver) = size;
        sent.peer_offset(receiver) = offset;
      }
      if (receiver == me) {
        received.size(sender) = size;
        received.offset(sender) = offset;
      }
      offset += strided ? slots.tokens : size;
      routed += load.slots;
    }
    if (receiver == me) *needed = routed;
  }

  TE_HOST_DEVICE void LayOutSender(int32_t sender) const {
    const int32_t me = Me();
    int32_t offset = 0;
    for (int32_t receiver = 0; receiver < slots.ranks; ++receiver) {
      if (sender == me) sent.offset(receiver) = offset;
      if (receiver == me) received.peer_offset(sender) = offset;
      offset += strided ? slots.tokens : sizes[sender * slots.ranks + receiver];
    }
  }

  // Fills in the token's slots that `receiver` owns; rank 0 also stands in for unused ones.
  // `before` is the load of all earlier tokens for `receiver`, and `room` is Room(receiver).
  TE_HOST_DEVICE void PlaceToken(int32_t token, int32_t receiver, Load before, int32_t room) const {
    const int32_t row =
        before.tokens < sent.size(receiver) ? sent.offset(receiver) + before.tokens : -1;
    const bool by_rank = slots.ranks < slots.top_k;
    bool travels = false;
    for (int32_t slot = token * slots.top_k; slot < (token + 1) * slots.top_k; ++slot) {
      const int32_t id = slots.expert_ids[slot];
      const bool owned = slots.Owns(receiver, id);
      if (!owned && !(receiver == 0 && slots.Unused(id))) continue;
      if (!by_rank) rows[slot] = owned && !travels ? row : -1;
      kept_ids[slot] = owned && before.slots++ < room ? id : -1;
      travels |= owned;
    }
    if (by_rank) rows[token * slots.ranks + receiver] = travels ? row : -1;
  }
};

// out[targets[i, j]] = in[sources[i]], for rows of any type. An index out of range is skipped, and
// rows of `out` that no index names are left as they are.
struct Pack {
  const void* in;          // [in_rows, row_bytes]
  const int32_t* sources;  // [count], or null for 0, 1, 2...
  const int32_t* targets;  // [count, copies]
  void* out;               // [out_rows, row_bytes]
  int32_t count;
  int32_t copies;
  int32_t in_rows;
  int32_t out_rows;
  int64_t row_bytes;

  // Both return -1 for a row to skip.
  TE_HOST_DEVICE int64_t Source(int64_t i) const {
    const int64_t row = sources ? sources[i] : i;
    return row >= 0 && row < in_rows ? row : -1;
  }

  TE_HOST_DEVICE int64_t Target(int64_t i, int32_t copy) const {
    const int64_t row = targets[i * copies + copy];
    return row >= 0 && row < out_rows ? row : -1;
  }
};

}  // namespace te_jax::ep
