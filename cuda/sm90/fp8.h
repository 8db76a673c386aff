#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/fp8.h"
#include "cc/base/status.h"

// Block-scaled FP8 products on Hopper, under the same terms as grouped_gemm.h.
namespace te_jax::sm90 {

bool Supports(const Fp8GroupedGemm& problem);
bool Supports(const Fp8ExpertsUp& problem);

Status Launch(const Fp8GroupedGemm& problem, void* scratch, int sm_margin, cudaStream_t stream);
Status Launch(const Fp8ExpertsUp& problem, void* scratch, int sm_margin, cudaStream_t stream);

}  // namespace te_jax::sm90
