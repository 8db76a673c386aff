#pragma once

#include <cuda.h>

#include <cstdint>

#include "cc/base/status.h"

namespace te_jax {

// A stack of row-major matrices, which may overlap, and the box that one copy takes from one.
struct Boxes {
  const void* data;
  int element_bytes;
  int64_t columns, rows, count;
  int64_t row_stride, stride;  // In elements
  int box_columns, box_rows;
  bool is_swizzled;  // By 128 bytes
  CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
};

// Describes the boxes to TMA. Whatever lies outside a matrix reads as zero.
Status EncodeTensorMap(const Boxes& boxes, CUtensorMap* map);

}  // namespace te_jax
