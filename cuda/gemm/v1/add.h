#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cc/base/dtype.h"
#include "cc/base/status.h"

namespace te_jax::v1 {

// What a product is added to: a matrix of the result's type, or with stride 0 one row.
struct Addend {
  const void* data;
  int64_t stride;
};

// out = sums + addend, rounded once. `sums` may be null for zeros. Both extents must be positive.
Status Add(const float* sums, Addend addend, void* out, int64_t rows, int64_t columns, DType type,
           cudaStream_t stream);

}  // namespace te_jax::v1
