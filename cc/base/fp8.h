#pragma once

#include <cstdint>

#include "cc/base/experts.h"
#include "cc/base/gemm.h"
#include "cc/base/halves.h"
#include "cc/base/host_device.h"

namespace te_jax {

// Block-scaled e4m3: an element stands for its value times its block's scale. A block is 128
// elements along the reduction, of one row of activations or of 128 columns of a matrix.
inline constexpr int kFp8Block = 128;
// The reduction is contiguous, and padded with zeros to a multiple of this for TMA.
inline constexpr int kFp8Alignment = 16;

// How many blocks, and so scales, cover `extent` elements.
TE_HOST_DEVICE constexpr int64_t Fp8Blocks(int64_t extent) {
  return CeilDiv<int64_t>(extent, kFp8Block);
}

TE_HOST_DEVICE constexpr int64_t Fp8Padded(int64_t extent) {
  return RoundUp<int64_t>(extent, kFp8Alignment);
}

// The scale that takes a block's largest magnitude to e4m3's. It stays invertible for a block of
// zeros, and NaN passes through.
TE_HOST_DEVICE float Fp8Scale(float largest) {
  constexpr float kTiny = 0x1p-100f, kLargestFp8 = 448;
  return (largest < kTiny ? kTiny : largest) * (1 / kLargestFp8);
}

struct Fp8Scales {
  const float* rows;  // [ceil(K / 128), M]
  Halves matrices;  // [G, ceil(N / 128), ceil(K / 128)] of float each, in runs of a group's scales
};

// `product` has e4m3 operands and `transpose_rhs`; its `in_type` is not used.
struct Fp8GroupedGemm {
  GroupedGemm product;
  Fp8Scales scales;
};

// In `up`, x is e4m3 with a row for each sorted row, and act is e4m3. Each half of wi is e4m3
// [E, F, H], in runs of F x H.
struct Fp8ExpertsUp {
  ExpertsUp up;
  Fp8Scales scales;
  float* act_scales;  // [ceil(F / 128), R]
};

// How many columns each of `parts` parts of `size` takes in a reduction that runs through them all.
// Where there are several, each starts a block.
TE_HOST_DEVICE constexpr int64_t Fp8PaddedPart(int64_t size, int parts) {
  return RoundUp<int64_t>(size, parts > 1 ? kFp8Block : kFp8Alignment);
}

// In `down_grad`, dy is e4m3 with a row for each sorted row, and wo is e4m3. dpre is also written
// in e4m3, for the input gradient, with each half padded with zeros as Fp8PaddedPart says.
struct Fp8ExpertsDownGrad {
  ExpertsDownGrad down_grad;
  Fp8Scales scales;
  uint8_t* dpre_values;  // [R, halves * padded F]
  float* dpre_scales;    // [halves * ceil(F / 128), R]
};

}  // namespace te_jax
