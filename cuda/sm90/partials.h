#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/grouped_gemm.h"
#include "cc/base/status.h"
#include "cuda/sm90/plan.h"

namespace te_jax::sm90 {

// Writes the tiles of a weight gradient that were summed in pieces, adding those in a fixed order.
Status AddPartials(const GroupedWeightGrad& problem, const WeightGradSchedule& schedule,
                   const Plan* plan, const float* partials, cudaStream_t stream);

}  // namespace te_jax::sm90
