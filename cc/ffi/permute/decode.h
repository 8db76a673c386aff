#pragma once

#include <cstdint>

#include "cc/base/permute.h"
#include "cc/ffi/handler.h"

namespace te_jax::permute {

// Keeps the indices of scratch arrays, and loops that step by these counts, within 32 bits.
inline constexpr int64_t kMaxShares = 1 << 16;

// Checks an array [T, k] of int32.
Status CheckSlotTable(const Buffer& table, const char* name);

Status DecodeSortSlots(SortSlots* sort, Buffer expert_ids, Result group_sizes, Result row_slots,
                       Result slot_rows, Result histograms);
inline constexpr Decoder kSortSlots(DecodeSortSlots);

Status DecodeGatherRows(GatherRows* gather, Buffer x, Buffer weights, Buffer row_slots, Result out,
                        int32_t top_k);
inline constexpr Decoder kGatherRows(DecodeGatherRows, "top_k");

Status DecodeSumSlots(SumSlots* sum, Buffer rows, Buffer weights, Buffer slot_rows, Buffer initial,
                      Result out);
inline constexpr Decoder kSumSlots(DecodeSumSlots);

Status DecodeSlotDots(SlotDots* dots, Buffer rows, Buffer x, Buffer slot_rows, Result out);
inline constexpr Decoder kSlotDots(DecodeSlotDots);

}  // namespace te_jax::permute
