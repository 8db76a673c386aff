#pragma once

#include <cuda.h>

#include <cstdint>

#include "cc/base/status.h"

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
// Whatever lies outside the matrix reads as zero.
Status EncodeTensorMap(const MatrixStack& stack, int box_rows, CUtensorMap* map);

}  // namespace te_jax::sm90
