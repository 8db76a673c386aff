#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/gemm.h"
#include "cc/base/status.h"
#include "cuda/sm90/work_list.h"

namespace te_jax::sm90 {

// Writes the tiles of a weight gradient that were summed in pieces, adding those in a fixed order.
// If the strips are gated, `out_up` is the second result.
Status AddPartials(const GroupedWeightGrad& problem, void* out_up, const Strips& strips,
                   const WeightGradSchedule& schedule, const WorkList* work, const float* partials,
                   cudaStream_t stream);

}  // namespace te_jax::sm90
