#pragma once

#include <cstdint>

#include "cc/base/activations.h"
#include "cc/base/dtype.h"
#include "cc/base/gemm.h"
#include "cc/base/groups.h"
#include "cc/base/halves.h"
#include "cc/base/host_device.h"

namespace te_jax {

// The fused stages of the experts. They work on R = `groups.rows` rows sorted by expert, and read
// each row's token in place. Rows past the last group are neither read nor written.
// W is 2F for a gated activation (the gate half, then the up half) and F otherwise.

// Which token each sorted row stands for. Slots out of range are clamped.
struct RowSlots {
  const int32_t* slots;  // [R], each token * top_k + choice
  int32_t top_k;
  int32_t tokens;

  TE_HOST_DEVICE int32_t Clamp(int32_t slot) const { return Max(0, Min(slot, tokens * top_k - 1)); }
  TE_HOST_DEVICE int32_t Slot(int32_t row) const { return Clamp(slots[row]); }
};

// LoRA's term of a product, rows[r] @ matrices[e], which joins its sums before they are rounded.
// The matrices lie as the product's own do, with `rank` as the length of the reduction.
struct Update {
  const void* rows;  // [R, rank], or null for none
  Halves matrices;
  int64_t rank;
};

// pre = input_weight * (x[token] @ wi[e]) + bi[e], and act = activation(pre).
struct ExpertsUp {
  const void* x;               // [T, H]
  Halves wi;                   // [E, H, F] each, in runs of F
  Halves bi;                   // [E, F] each, in runs of F, or null
  const float* input_weights;  // [T, top_k], or null for ones
  void* act;                   // [R, F]
  void* pre;                   // [R, W], or null if not wanted
  Groups groups;
  RowSlots row_slots;
  int64_t hidden_size;
  int64_t expert_size;
  DType type;
  Activation activation;
  Update update;
};

// How many columns of F each partial sum of a routing weight's gradient covers.
inline constexpr int kColumnsPerPart = 128;

// With g = dy[token] @ wo[e]^T and a = activation(pre): the gradient of `pre` for weight * g, the
// rows weight * a that wo's gradient needs, and partial sums of the weight's gradient <g, a>.
struct ExpertsDownGrad {
  const void* dy;        // [T, H]
  const void* wo;        // [E, F, H]
  const void* pre;       // [R, W]
  const float* weights;  // [T, top_k], or null for ones
  void* dpre;            // [R, W]
  void* weighted_act;    // [R, F]
  float* dweight_parts;  // [ceil(F / kColumnsPerPart), R]
  Groups groups;
  RowSlots row_slots;
  int64_t hidden_size;
  int64_t expert_size;
  DType type;
  Activation activation;
  Update update;
};

// The W of an ExpertsUp or an ExpertsDownGrad.
template <typename Problem>
int64_t WidthOf(const Problem& problem) {
  return problem.activation.Halves() * problem.expert_size;
}

// A GroupedGemm of sorted rows with further terms, rounded once.
//
// With `up`, it is their gradient for a separate gate: dpre[:, :F] @ gate[e]^T + dpre[:, F:] @
// up[e]^T. `product` is then the gate's term, with K = F, but its `lhs` is all of dpre [R, 2F].
struct ExpertsProduct {
  GroupedGemm product;
  const void* up;  // [E, H, F], or null
  Update update;
};

// A weight gradient, one of whose operands has a row for each token and is read through the slots.
struct ExpertsWeightGrad {
  GroupedWeightGrad product;
  RowSlots row_slots;
  bool gather_lhs;
  // Null, or with `gather_lhs` a second result like `product.out`. The right operand is then
  // [R, 2N], and this is the gradient for its second half.
  void* out_up;
};

}  // namespace te_jax
