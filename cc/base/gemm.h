#pragma once

#include <cstdint>

#include "cc/base/dtype.h"
#include "cc/base/groups.h"

namespace te_jax {

// All matrices are dense and row-major, and M is `groups.rows`.

// out[rows of g] = lhs[rows of g] @ rhs[g] + bias[g]; rows of no local group are zero.
struct GroupedGemm {
  const void* lhs;   // [M, K]
  const void* rhs;   // [G, K, N], or [G, N, K] with `transpose_rhs`
  const void* bias;  // [G, N] of `out_type`, or null
  void* out;         // [M, N]
  Groups groups;
  int64_t k;
  int64_t n;
  DType in_type;
  DType out_type;
  bool transpose_rhs;
};

// out[g] = lhs[rows of g]^T @ rhs[rows of g]; an empty group's is zero. With `accumulate` the
// product is added to out[g] and rounded once, and an empty group's out[g] is left alone.
struct GroupedWeightGrad {
  const void* lhs;  // [M, K]
  const void* rhs;  // [M, N]
  void* out;        // [G, K, N]
  Groups groups;
  int64_t k;
  int64_t n;
  DType in_type;
  DType out_type;
  bool accumulate;
};

}  // namespace te_jax
