#pragma once

#include <cuda.h>

#include <cstdint>

#include "cc/base/status.h"
#include "cuda/common/tensor_map.h"

namespace te_jax::sm90 {

// A stack of row-major matrices of 16-bit elements. The matrices may overlap.
struct MatrixStack {
  const void* data;
  int64_t count;
  int64_t rows;
  int64_t columns;
  int64_t stride;  // Between matrices, in elements.
  int64_t row_stride = columns;
};

// Describes loads of `box_rows` x 64 elements into shared memory with the 128-byte swizzle.
inline Status EncodeTensorMap(const MatrixStack& s, int box_rows, CUtensorMap* map) {
  return te_jax::EncodeTensorMap(
      {s.data, 2, s.columns, s.rows, s.count, s.row_stride, s.stride, 64, box_rows, true}, map);
}

}  // namespace te_jax::sm90
