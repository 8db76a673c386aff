#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cc/base/dtype.h"
#include "cc/base/status.h"

struct cublasContext;

namespace te_jax::v1 {

// out = lhs @ rhs, or out += lhs @ rhs, for dense row-major matrices.
struct Product {
  const void* lhs;  // [rows, depth], unless transposed
  const void* rhs;  // [depth, columns], unless transposed
  void* out;        // [rows, columns]
  int64_t rows;
  int64_t columns;
  int64_t depth;
  DType in_type;
  DType out_type;
  bool transpose_lhs;
  bool transpose_rhs;
  bool accumulate;
  bool allow_tf32;
};

// The cuBLAS that JAX's CUDA plugin brings. It is found at run time, so that te_jax imports
// without it and adds no second copy.
class Cublas {
 public:
  // Creates the handle of `stream` and a spare one, unless they exist. Only at run time does a call
  // learn that it is on another stream, which then takes the spare.
  static Status CreateHandles(cudaStream_t stream);
  static int64_t HandleCount();

  static Status ForStream(cudaStream_t stream, Cublas* cublas);

  // Every extent must be positive.
  Status Multiply(const Product& product) const;

 private:
  cublasContext* handle_ = nullptr;
};

}  // namespace te_jax::v1
