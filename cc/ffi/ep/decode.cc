#include "cc/ffi/ep/decode.h"

#include "cc/base/groups.h"
#include "cc/ffi/permute/decode.h"

namespace te_jax::ep {
namespace {

using permute::CheckSlotTable;

Status DecodeSlots(Slots* slots, const Buffer& expert_ids, const Buffer& own_loads,
                   int32_t experts_per_rank) {
  TE_RETURN_IF_ERROR(
      CheckBuffer(own_loads, "a rank's own loads", ffi::S32, {kAnySize, kAnySize, 2}));
  const int64_t ranks = Dim(own_loads, 0);
  TE_RETURN_IF_ERROR(CheckCount(Dim(own_loads, 1), "the number of runs", kMaxRuns));
  TE_RETURN_IF_ERROR(CheckSlotTable(expert_ids, "expert_ids"));
  TE_RETURN_IF_ERROR(CheckCount(ranks, "the number of ranks", kMaxGroups));
  TE_RETURN_IF_ERROR(CheckCount(experts_per_rank, "experts_per_rank", kMaxGroups / ranks));
  TE_RETURN_IF_ERROR(CheckAtMost(expert_ids.element_count(), "a rank's slots", kMaxRows / ranks));
  slots->expert_ids = Data<int32_t>(expert_ids);
  slots->tokens = Dim(expert_ids, 0);
  slots->top_k = Dim(expert_ids, 1);
  slots->ranks = ranks;
  slots->runs = Dim(own_loads, 1);
  slots->experts_per_rank = experts_per_rank;
  return Status::Ok();
}

// XLA packs the elements of these types, though ByteWidth says that each takes a byte.
Status CheckWholeBytes(ffi::DataType type) {
  using T = ffi::DataType;
  for (T packed : {T::S1, T::S2, T::S4, T::U1, T::U2, T::U4, T::F4E2M1FN}) {
    if (type == packed) return Status::InvalidArgument("in must have elements of whole bytes");
  }
  return Status::Ok();
}

}  // namespace

Status DecodeCount(Count* count, Buffer expert_ids, Result loads, int32_t experts_per_rank) {
  count->loads = Data<Load>(*loads);
  return DecodeSlots(&count->slots, expert_ids, *loads, experts_per_rank);
}

Status DecodeItinerary(Itinerary* itinerary, Buffer expert_ids, Buffer own_loads, Buffer loads,
                       Buffer rank, Result out, int32_t experts_per_rank, int32_t capacity,
                       bool strided) {
  TE_RETURN_IF_ERROR(DecodeSlots(&itinerary->slots, expert_ids, own_loads, experts_per_rank));
  const int32_t ranks = itinerary->slots.ranks;
  const int64_t slots = expert_ids.element_count();
  const int64_t rows = int64_t{itinerary->slots.tokens} * itinerary->slots.Copies();
  TE_RETURN_IF_ERROR(CheckBuffer(loads, "loads", ffi::S32, {ranks, ranks, 2}));
  TE_RETURN_IF_ERROR(CheckBuffer(rank, "rank", ffi::S32, {}));
  TE_RETURN_IF_ERROR(CheckBuffer(*out, "out", ffi::S32, {rows + slots + (6 + ranks) * ranks + 1}));
  itinerary->loads = Data<Load>(loads);
  itinerary->own_loads = Data<Load>(own_loads);
  itinerary->rank = Data<int32_t>(rank);
  itinerary->capacity = Max(0, capacity);
  itinerary->strided = strided;
  itinerary->rows = Data<int32_t>(*out);
  itinerary->sent = {itinerary->rows + rows, ranks};
  itinerary->received = {itinerary->sent.tables + 3 * ranks, ranks};
  itinerary->sizes = itinerary->received.tables + 3 * ranks;
  itinerary->kept_ids = itinerary->sizes + ranks * ranks;
  itinerary->needed = itinerary->kept_ids + slots;
  return Status::Ok();
}

Status DecodePack(Pack* pack, Buffer in, Buffer sources, Buffer targets, Buffer into, Result out) {
  TE_RETURN_IF_ERROR(CheckShape(in, "in", {kAnySize, kAnySize}));
  TE_RETURN_IF_ERROR(CheckBuffer(*out, "out", in.element_type(), {kAnySize, Dim(in, 1)}));
  TE_RETURN_IF_ERROR(CheckAtMost(Max(Dim(in, 0), Dim(*out, 0)), "the number of rows", kMaxRows));
  TE_RETURN_IF_ERROR(CheckSlotTable(targets, "targets"));
  TE_RETURN_IF_ERROR(CheckOptional(sources, "sources", ffi::S32, {Dim(targets, 0)}));
  TE_RETURN_IF_ERROR(CheckAliased(into, "into", *out));
  TE_RETURN_IF_ERROR(CheckWholeBytes(in.element_type()));
  pack->in = in.untyped_data();
  pack->sources = Data<int32_t>(sources);
  pack->targets = Data<int32_t>(targets);
  pack->out = out->untyped_data();
  pack->count = Dim(targets, 0);
  pack->copies = Dim(targets, 1);
  pack->in_rows = Dim(in, 0);
  pack->out_rows = Dim(*out, 0);
  pack->row_bytes = Dim(in, 1) * ffi::ByteWidth(in.element_type());
  return Status::Ok();
}

}  // namespace te_jax::ep
