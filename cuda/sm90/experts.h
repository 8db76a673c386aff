#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/experts.h"
#include "cc/base/status.h"

// The fused stages of the experts on Hopper, under the same terms as grouped_gemm.h.
namespace te_jax::sm90 {

bool Supports(const ExpertsUp& problem);
bool Supports(const ExpertsDownGrad& problem);
bool Supports(const ExpertsWeightGrad& problem);

Status Launch(const ExpertsUp& problem, void* scratch, int sm_margin, cudaStream_t stream);
Status Launch(const ExpertsDownGrad& problem, void* scratch, int sm_margin, cudaStream_t stream);
Status Launch(const ExpertsWeightGrad& problem, void* scratch, int sm_margin, cudaStream_t stream);

}  // namespace te_jax::sm90
