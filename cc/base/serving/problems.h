#pragma once

#include <cstdint>

#include "cc/base/activations.h"
#include "cc/base/dtype.h"
#include "cc/base/elements.h"
#include "cc/base/experts.h"
#include "cc/base/fp8.h"
#include "cc/base/groups.h"
#include "cc/base/route.h"
#include "cc/base/serving/four_bit.h"
#include "cc/base/serving/row_tiles.h"

// Products whose time goes to reading the weights: those of a few tokens, and those in 4 bits.
namespace te_jax {

enum class WeightFormat { kPlain, kFp8, kMxfp4, kInt4 };

// Matrices [G, K, N] as their format stores them. They may be half the columns of what is stored.
struct Matrices {
  const void* values;
  const void* scales;  // Null for plain ones
  const void* bias;    // [G, N], or null
  int64_t groups;
  int64_t k;
  int64_t n;
  int32_t parts;  // The arrays have this many times N columns.
  WeightFormat format;
  DType scale_type;  // Of INT4

  bool IsFourBit() const { return format == WeightFormat::kMxfp4 || format == WeightFormat::kInt4; }

  // Of a 4-bit format.
  int ScaleBytes() const { return format == WeightFormat::kInt4 ? 2 : 1; }

  // The gate (0) or the up half (1), of matrices whose plain values and bias have 16 bits.
  Matrices Half(int which) const {
    Matrices half = *this;
    half.n = n / 2;
    half.parts = 2;
    const auto skip = [&](const void*& array, int64_t bytes) {
      if (array) array = static_cast<const char*>(array) + which * bytes;
    };
    skip(half.bias, half.n * 2);
    if (format == WeightFormat::kFp8) {
      skip(half.values, half.n * Fp8Padded(k));
      skip(half.scales, Fp8Blocks(half.n) * Fp8Blocks(k) * sizeof(float));
    } else {
      skip(half.values, half.n * (IsFourBit() ? four_bit::kGroupBytes : 2));
      skip(half.scales, half.n * ScaleBytes());
    }
    return half;
  }
};

// For each row of group g: out = input_weight * (row @ matrices[g]) + bias[g], and perhaps
// act = activation(out). FP8 matrices multiply rows that are rounded to FP8 as they are read.
struct StreamedProduct {
  const void* in;              // [R, K], or the tokens [T, K] if there are `row_slots`
  RowSlots row_slots;          // Its `slots` may be null.
  const float* input_weights;  // [T, top_k], or null for ones
  Matrices matrices[2];        // With a gated activation, the gate and the up half; or else one.
  void* out;                   // [R, the columns of all halves], or null if not wanted
  void* act;                   // [R, N], or null for no activation
  Activation activation;
  DType type;
  DType out_type;   // Also the bias's: `type`, or fp32 if there is no activation.
  bool transposed;  // Whether 4-bit matrices are transposed first, so that `in` is [R, N].
  Update update;    // Only with 4-bit matrices
  // If this has pre-activations, it takes a transposed product in place of `out`.
  ExpertsDownGrad down_grad;

  int Halves() const { return act ? activation.Halves() : 1; }
  int64_t Depth() const { return transposed ? matrices[0].n : matrices[0].k; }
  int64_t Width() const { return transposed ? matrices[0].k : matrices[0].n; }
};

// A product on rows that are sorted already. If `out` is its only result, rows of no group get 0.
struct FourBitGemm {
  StreamedProduct product;
  Groups groups;
  RowTile* tiles;  // [RowTileRoom(groups, rows)] of scratch
};

// y[t] = the sum over j, in that order, of weights[t, j] * expert(x[t]) for expert_ids[t, j].
struct FewTokens {
  static constexpr int32_t kMostSlots = 4096;
  static constexpr int32_t kMostExperts = 2048;

  const int32_t* expert_ids;  // [T, top_k]; those outside [0, E) mark unused slots.
  const float* weights;       // [T, top_k], or null if they are the up product's `input_weights`
  int32_t* row_slots;         // [T * top_k] of scratch, which the up product reads
  int32_t* slot_rows;         // [T * top_k] of scratch
  RowTile* tiles;             // [RowTileRoom(E, T * top_k)] of scratch
  int32_t all_experts;        // Those of other ranks too, among which the slots divide.
  StreamedProduct up;
  StreamedProduct down;
  void* y;  // [T, H]

  TE_HOST_DEVICE int32_t Slots() const { return up.row_slots.tokens * up.row_slots.top_k; }
  TE_HOST_DEVICE int32_t Experts() const { return up.matrices[0].groups; }
};

// `route` for logits = x @ matrix + bias, which are summed in fp32. Each token is a share.
struct FewTokensRouter {
  static constexpr int32_t kMostExperts = 512;
  static constexpr int32_t kExpertsMultiple = 4;

  const void* x;       // [T, H]
  const void* matrix;  // [H, E]
  const float* bias;   // [E], or null
  float* logits;       // [T, E], which `route` reads
  Route route;
  int32_t hidden_size;
  DType type;
  DType matrix_type;
};

}  // namespace te_jax
