#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/route.h"
#include "cc/base/status.h"

namespace te_jax::router {

// Enqueues a kernel and nothing else, so a CUDA graph can capture it.
Status Launch(const Route& route, cudaStream_t stream);

}  // namespace te_jax::router
