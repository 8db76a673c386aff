#pragma once

#include <cuda_runtime.h>

#include "cc/base/status.h"
#include "cuda/common/cuda_status.h"

namespace te_jax::sm90 {

// Lets `kernel` start while the one before it in the stream still runs, which hides its launch.
// It must call cudaGridDependencySynchronize before it touches global memory.
template <typename... Params, typename... Args>
Status LaunchEarly(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream, const Args&... args) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, shared_bytes, stream, &early, 1};
  return ToStatus(cudaLaunchKernelEx(&config, kernel, args...), "Launching an SM90 kernel");
}

}  // namespace te_jax::sm90
