#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/status.h"

namespace te_jax::serving {

// An SM's shared memory, of which the system takes some for each block.
inline constexpr int kSharedBytes = 228 * 1024;
inline constexpr int kSystemBytes = 1024;

struct Grid {
  int blocks;
  int threads;
  int shared_bytes = 0;
};

Status LaunchEarly(const void* kernel, const Grid& grid, const void* parameter,
                   cudaStream_t stream);

// The kernel may start before the one ahead of it has finished, so it must call
// cudaGridDependencySynchronize before it touches memory that an earlier kernel may be using.
template <typename Parameter>
Status LaunchEarly(void (*kernel)(Parameter), const Grid& grid, const Parameter& parameter,
                   cudaStream_t stream) {
  return LaunchEarly(reinterpret_cast<const void*>(kernel), grid, &parameter, stream);
}

}  // namespace te_jax::serving
