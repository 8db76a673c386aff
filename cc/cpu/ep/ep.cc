#include "cc/cpu/ep/ep.h"

#include <cstdint>
#include <cstring>

namespace te_jax::ep {
namespace {

constexpr int64_t kBytesPerTask = 1 << 18;

void CountFor(const Count& count, int32_t receiver) {
  const Slots& slots = count.slots;
  for (int32_t run = 0; run < slots.runs; ++run) {
    Load total = {};
    for (int32_t token = slots.RunBegin(run), end = slots.RunBegin(run + 1); token < end; ++token) {
      total = total + slots.LoadOf(token, receiver);
    }
    count.loads[receiver * slots.runs + run] = total;
  }
}

void MakeItinerary(const Itinerary& itinerary) {
  const int32_t ranks = itinerary.slots.ranks;
  for (int32_t receiver = 0; receiver < ranks; ++receiver) itinerary.LayOutReceiver(receiver);
  for (int32_t sender = 0; sender < ranks; ++sender) itinerary.LayOutSender(sender);
  for (int32_t receiver = 0; receiver < ranks; ++receiver) {
    const int32_t room = itinerary.Room(receiver);
    Load before = {};
    for (int32_t token = 0; token < itinerary.slots.tokens; ++token) {
      itinerary.PlaceToken(token, receiver, before, room);
      before = before + itinerary.slots.LoadOf(token, receiver);
    }
  }
}

void PackRow(const Pack& pack, int64_t i) {
  const int64_t source = pack.Source(i);
  if (source < 0) return;
  for (int32_t copy = 0; copy < pack.copies; ++copy) {
    const int64_t target = pack.Target(i, copy);
    if (target < 0) continue;
    std::memcpy(static_cast<char*>(pack.out) + target * pack.row_bytes,
                static_cast<const char*>(pack.in) + source * pack.row_bytes, pack.row_bytes);
  }
}

}  // namespace

cpu::Tasks TasksFor(const Count& count) {
  return {count.slots.ranks, [count](int64_t receiver) { CountFor(count, receiver); }};
}

cpu::Tasks TasksFor(const Itinerary& itinerary) {
  return {1, [itinerary](int64_t) { MakeItinerary(itinerary); }};
}

cpu::Tasks TasksFor(const Pack& pack) {
  if (pack.row_bytes == 0) return {};
  const int64_t rows = CeilDiv(kBytesPerTask, pack.row_bytes * pack.copies);
  return {CeilDiv<int64_t>(pack.count, rows), [pack, rows](int64_t task) {
            const int64_t end = Min<int64_t>((task + 1) * rows, pack.count);
            for (int64_t i = task * rows; i < end; ++i) PackRow(pack, i);
          }};
}

}  // namespace te_jax::ep
