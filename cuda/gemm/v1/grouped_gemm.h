#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

#include "cc/base/gemm.h"
#include "cc/base/status.h"

// The V1 grouped GEMM: one cuBLAS call for each group. It waits for the stream in order to read
// the sizes, so a CUDA graph cannot capture it.
namespace te_jax::v1 {

struct Context {
  cudaStream_t stream;
  bool allow_tf32;
  // Device memory for the work that this call puts on the stream, or null if there is no room.
  std::function<void*(int64_t bytes)> allocate;
};

// Does beforehand what `Run` must not do beside a collective: see cuda/common/loading.h. `stream`
// is the program's main one.
Status Initialize(cudaStream_t stream);

// The handles created so far, on all devices.
int64_t CublasHandleCount();

Status Run(const GroupedGemm& problem, const Context& context);
Status Run(const GroupedWeightGrad& problem, const Context& context);

}  // namespace te_jax::v1
