#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/permute.h"
#include "cc/base/status.h"

// Each enqueues kernels and nothing else, so a CUDA graph can capture it.
namespace te_jax::permute {

Status Launch(const SortSlots& sort, cudaStream_t stream);
Status Launch(const GatherRows& gather, cudaStream_t stream);
Status Launch(const SumSlots& sum, cudaStream_t stream);
Status Launch(const SlotDots& dots, cudaStream_t stream);

}  // namespace te_jax::permute
