#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cc/base/dtype.h"
#include "cc/base/status.h"

// Rounding bf16, fp16 or fp32 to the block-scaled e4m3 of cc/base/fp8.h, on SM80 and later. Kp is K
// rounded up to kFp8Alignment. Launches never allocate, synchronise or read device memory.
namespace te_jax::fp8 {

// Each token is rounded once, and written to those of its `slot_rows` that are in range. Other rows
// are left as they are.
struct QuantizeRows {
  const void* x;             // [T, K]
  const int32_t* slot_rows;  // [T, top_k], or null for every row in order
  uint8_t* values;           // [R, Kp]
  float* scales;             // [ceil(K / 128), R]
  int64_t tokens;
  int64_t rows;
  int64_t k;
  int32_t top_k;
  DType type;
};

// The matrices are one or two parts of `part_size` columns, in each of which the blocks start
// afresh. Two parts lie side by side in the first array, or in an array each. Either layout may be
// null.
struct QuantizeWeights {
  struct Array {
    const void* matrices;  // [G, K, N]
    uint8_t* values;       // [G, N, Kp]
    float* scales;         // [G, its parts * ceil(part_size / 128), ceil(K / 128)]
  };

  Array arrays[2];
  uint8_t* transposed_values;  // [G, K, parts, Fp8PaddedPart(part_size, parts)]
  float* transposed_scales;    // [G, ceil(K / 128), parts, ceil(part_size / 128)]
  int64_t groups;
  int64_t k;
  int64_t part_size;
  int32_t parts;
  int32_t parts_per_array;
  DType type;
};

Status Launch(const QuantizeRows& problem, cudaStream_t stream);
Status Launch(const QuantizeWeights& problem, cudaStream_t stream);

}  // namespace te_jax::fp8
