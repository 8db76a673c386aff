#pragma once

#include <cstdint>

#include "cc/base/dtype.h"

namespace te_jax::cpu {

// Part of a row-major matrix whose rows are `stride` elements apart.
struct MatrixView {
  const void* data;
  int64_t stride;
};

enum class Transpose { kNeither, kLhs, kRhs };

// out = addend + lhs @ rhs on one thread, summed in fp32, or fp64 for fp64. The output should fit
// in a core's cache; the depth may be anything.
struct BlockProduct {
  MatrixView lhs;     // [rows, depth], unless transposed
  MatrixView rhs;     // [depth, columns], unless transposed
  MatrixView addend;  // [rows, columns] of `out_type`, or null. May be `out`, or have stride 0.
  void* out;          // [rows, columns]
  int64_t out_stride;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  DType in_type;
  DType out_type;
  Transpose transpose;
};

// One source file, compiled for each level of x86-64.
namespace baseline {
void Multiply(const BlockProduct& product);
}
namespace avx2 {
void Multiply(const BlockProduct& product);
}
namespace avx512 {
void Multiply(const BlockProduct& product);
}

}  // namespace te_jax::cpu
