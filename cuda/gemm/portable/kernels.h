#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include "cc/base/gemm.h"
#include "cc/base/status.h"
#include "cuda/gemm/portable/schedule.h"

namespace te_jax::portable {

// The kernels for operands of type T. Each type is a file of its own, so that they compile in
// parallel and a driver that must compile the PTX does so only for the types in use.
template <typename T>
struct Kernels {
  static Status Launch(const GroupedGemm& problem, Segments segments, cudaStream_t stream);
  static Status Launch(const GroupedWeightGrad& problem, Segments segments, cudaStream_t stream);
};

}  // namespace te_jax::portable
