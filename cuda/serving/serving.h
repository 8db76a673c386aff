#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/serving/problems.h"
#include "cc/base/status.h"

// What runs on the streaming kernel. The current device must be SM90. Launches never allocate,
// synchronise or read device memory.
namespace te_jax::serving {

Status Launch(const FourBitGemm& problem, int sm_margin, cudaStream_t stream);

// With a `router`, the experts' ids and weights are its results.
Status Launch(const FewTokens& problem, const FewTokensRouter* router, int sm_margin,
              cudaStream_t stream);

}  // namespace te_jax::serving
