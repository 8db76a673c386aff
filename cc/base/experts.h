#pragma once

#include <cstdint>

#include "cc/base/dtype.h"
#include "cc/base/grouped_gemm.h"
#include "cc/base/groups.h"
#include "cc/base/host_device.h"

namespace te_jax {

// The fused stages of the experts. They work on R = `groups.rows` rows sorted by expert, and read
// each row's token in place. Rows past the last group are neither read nor written.
// W is 2F for a gated activation (the gate half, then the up half) and F otherwise.

enum class Activation : int32_t { kSwiGlu, kGeGlu, kClampedSwiGlu, kGelu, kRelu, kSquaredRelu };

TE_HOST_DEVICE constexpr bool IsGated(Activation activation) {
  return activation <= Activation::kClampedSwiGlu;
}

// Which token each sorted row stands for. Slots out of range are clamped.
struct RowSlots {
  const int32_t* slots;  // [R], each token * top_k + choice
  int32_t top_k;
  int32_t tokens;

  TE_HOST_DEVICE int32_t Clamp(int32_t slot) const { return Max(0, Min(slot, tokens * top_k - 1)); }
  TE_HOST_DEVICE int32_t Slot(int32_t row) const { return Clamp(slots[row]); }
};

// pre = input_weight * (x[token] @ wi[e]) + bi[e], and act = activation(pre).
struct ExpertsUp {
  const void* x;               // [T, H]
  const void* wi;              // [E, H, W]
  const void* bi;              // [E, W], or null
  const float* input_weights;  // [T, top_k], or null for ones
  void* act;                   // [R, F]
  void* pre;                   // [R, W], or null if not wanted
  Groups groups;
  RowSlots row_slots;
  int64_t hidden_size;
  int64_t expert_size;
  DType type;
  Activation activation;
};

// How many columns of F each partial sum of a routing weight's gradient covers.
inline constexpr int kWeightGradientColumns = 128;

// With g = dy[token] @ wo[e]^T and a = activation(pre): the gradient of `pre` for weight * g, the
// rows weight * a that wo's gradient needs, and partial sums of the weight's gradient <g, a>.
struct ExpertsDownGrad {
  const void* dy;        // [T, H]
  const void* wo;        // [E, F, H]
  const void* pre;       // [R, W]
  const float* weights;  // [T, top_k], or null for ones
  void* dpre;            // [R, W]
  void* weighted_act;    // [R, F]
  float* dweight_parts;  // [ceil(F / kWeightGradientColumns), R]
  Groups groups;
  RowSlots row_slots;
  int64_t hidden_size;
  int64_t expert_size;
  DType type;
  Activation activation;
};

// A weight gradient, one of whose operands has a row for each token and is read through the slots.
struct ExpertsWeightGrad {
  GroupedWeightGrad product;
  RowSlots row_slots;
  bool gather_lhs;
};

}  // namespace te_jax
