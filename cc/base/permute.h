#pragma once

#include <cstdint>

#include "cc/base/dtype.h"
#include "cc/base/host_device.h"

// Moving rows between token order and expert order. There are T tokens of k slots, E experts and R
// sorted rows. No index that is read from memory is trusted.
namespace te_jax {

inline constexpr int32_t kMaxTopK = 64;

// A stable counting sort of the slots by expert. Unused slots and rows get -1.
struct SortSlots {
  const int32_t* expert_ids;  // [T * k]
  int32_t* group_sizes;       // [E]
  int32_t* row_slots;         // [T * k]
  int32_t* slot_rows;         // [T * k]
  int32_t* histograms;        // [blocks, E + 1] of scratch
  int32_t slots;
  int32_t num_experts;
  int32_t blocks;

  // Unused slots sort last, in a bin of their own, so that every row has one writer.
  TE_HOST_DEVICE int32_t Bins() const { return num_experts + 1; }

  TE_HOST_DEVICE int32_t Bin(int32_t slot) const {
    const int32_t id = expert_ids[slot];
    return id >= 0 && id < num_experts ? id : num_experts;
  }

  TE_HOST_DEVICE void Place(int32_t slot, int32_t bin, int32_t row) const {
    row_slots[row] = bin < num_experts ? slot : -1;
    slot_rows[slot] = bin < num_experts ? row : -1;
  }
};

// `SumSlots` and `GatherRows` both make each output row as a weighted sum of input rows, so one
// kernel serves them. Weights are double for a `type` of f64 and float otherwise.
struct RowTerm {
  int32_t row;   // Of the input; negative if the term is unused.
  int32_t slot;  // The index of its weight.
};

// out[t] = initial[t] + the sum over j of weights[t, j] * in[slot_rows[t, j]].
struct SumSlots {
  const void* in;            // [R, width]
  const void* weights;       // [T, k], or null for ones
  const int32_t* slot_rows;  // [T, k]; those outside [0, R) are skipped
  const void* initial;       // [T, width], or null for zeros; may be `out`
  void* out;                 // [T, width]
  int32_t rows;
  int32_t tokens;
  int32_t top_k;
  int64_t width;
  DType type;

  TE_HOST_DEVICE int32_t Outputs() const { return tokens; }
  TE_HOST_DEVICE int32_t Terms() const { return top_k; }

  TE_HOST_DEVICE RowTerm Term(int32_t token, int32_t j) const {
    const int32_t slot = token * top_k + j;
    const int32_t row = slot_rows[slot];
    return {row < rows ? row : -1, slot};
  }
};

// out[r] = weights[slot] * in[slot / k] for slot = row_slots[r], or zero if that is out of range.
struct GatherRows {
  const void* in;            // [T, width]
  const void* weights;       // [T, k], or null for ones
  const int32_t* row_slots;  // [R]
  void* out;                 // [R, width]
  int32_t rows;
  int32_t tokens;
  int32_t top_k;
  int64_t width;
  DType type;

  static constexpr const void* initial = nullptr;

  TE_HOST_DEVICE int32_t Outputs() const { return rows; }
  TE_HOST_DEVICE int32_t Terms() const { return 1; }

  TE_HOST_DEVICE RowTerm Term(int32_t row, int32_t) const {
    const int32_t slot = row_slots[row];
    return {slot >= 0 && slot < tokens * top_k ? slot / top_k : -1, slot};
  }
};

// out[t, j] = <sorted[slot_rows[t, j]], x[t]>, or zero if that row is out of range.
struct SlotDots {
  const void* sorted;        // [R, width]
  const void* x;             // [T, width]
  const int32_t* slot_rows;  // [T, k]
  void* out;                 // [T, k], of the weights' type
  int32_t rows;
  int32_t tokens;
  int32_t top_k;
  int64_t width;
  DType type;
};

}  // namespace te_jax
