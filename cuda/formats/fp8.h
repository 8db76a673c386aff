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

// N is `parts` equal parts, in each of which the blocks start afresh.
struct QuantizeWeights {
  const void* matrices;  // [G, K, N]
  uint8_t* values;       // [G, N, Kp]
  float* scales;         // [G, parts * ceil(N / parts / 128), ceil(K / 128)]
  int64_t groups;
  int64_t k;
  int64_t n;
  int32_t parts;
  DType type;
};

Status Launch(const QuantizeRows& problem, cudaStream_t stream);
Status Launch(const QuantizeWeights& problem, cudaStream_t stream);

}  // namespace te_jax::fp8
