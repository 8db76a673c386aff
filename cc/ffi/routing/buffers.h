#pragma once

#include <cstdint>

#include "cc/base/routing.h"
#include "cc/base/status.h"
#include "cc/ffi/buffers.h"

// The signatures of the routing targets, which are the same on every platform, and their checks.
// An absent operand has no elements.
namespace te_jax::routing {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

// Of a buffer whose rank has been checked.
inline int64_t Dim(const Buffer& buffer, int axis) { return buffer.dimensions()[axis]; }

// Null for a buffer with no elements.
template <typename T>
T* Data(const Buffer& buffer) {
  return buffer.element_count() ? static_cast<T*>(buffer.untyped_data()) : nullptr;
}

// Checks that `value` is in [1, most].
Status CheckCount(int64_t value, const char* name, int64_t most);

// Checks an array [T, k] of int32.
Status CheckSlotTable(const Buffer& table, const char* name);

inline auto BindRoute() {
  return ffi::Ffi::Bind()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .Ret<Buffer>()
      .Ret<Buffer>()
      .Ret<Buffer>()
      .Ret<Buffer>()
      .Ret<Buffer>()
      .Ret<Buffer>()
      .Attr<bool>("sigmoid")
      .Attr<bool>("normalize")
      .Attr<float>("scale")
      .Attr<int32_t>("num_groups")
      .Attr<int32_t>("top_groups")
      .Attr<int32_t>("top_per_group");
}

Status DecodeRoute(Route* route, Buffer logits, Buffer bias, Buffer mask, Result expert_ids,
                   Result weights, Result counts, Result probabilities, Result squared_lse,
                   Result scratch, bool sigmoid, bool normalize, float scale, int32_t num_groups,
                   int32_t top_groups, int32_t top_per_group);

inline auto BindSortSlots() {
  return ffi::Ffi::Bind().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>();
}

Status DecodeSortSlots(SortSlots* sort, Buffer expert_ids, Result group_sizes, Result row_slots,
                       Result slot_rows, Result histograms);

// What the three row targets begin with.
inline auto BindThreeOperands() {
  return ffi::Ffi::Bind().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>();
}

inline auto BindGatherRows() { return BindThreeOperands().Ret<Buffer>().Attr<int32_t>("top_k"); }

Status DecodeGatherRows(GatherRows* gather, Buffer x, Buffer weights, Buffer row_slots, Result out,
                        int32_t top_k);

inline auto BindSumSlots() { return BindThreeOperands().Arg<Buffer>().Ret<Buffer>(); }

Status DecodeSumSlots(SumSlots* sum, Buffer rows, Buffer weights, Buffer slot_rows, Buffer initial,
                      Result out);

inline auto BindSlotDots() { return BindThreeOperands().Ret<Buffer>(); }

Status DecodeSlotDots(SlotDots* dots, Buffer rows, Buffer x, Buffer slot_rows, Result out);

}  // namespace te_jax::routing
