#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/ep.h"
#include "cc/base/status.h"

// Each enqueues kernels and nothing else, so a CUDA graph can capture it.
namespace te_jax::ep {

Status Launch(const Count& count, cudaStream_t stream);
Status Launch(const Itinerary& itinerary, cudaStream_t stream);
Status Launch(const Pack& pack, cudaStream_t stream);

}  // namespace te_jax::ep
