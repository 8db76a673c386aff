#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/grouped_gemm.h"
#include "cc/base/status.h"

// The V1 grouped GEMM: one cuBLAS call for each group. It waits for the stream in order to read
// the sizes, so a CUDA graph cannot capture it.
namespace te_jax::v1 {

Status Run(const GroupedGemm& problem, bool allow_tf32, cudaStream_t stream);
Status Run(const GroupedWeightGrad& problem, bool allow_tf32, cudaStream_t stream);

}  // namespace te_jax::v1
