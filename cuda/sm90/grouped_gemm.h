#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/grouped_gemm.h"
#include "cc/base/status.h"

// The V2 grouped GEMM on Hopper. Launches never allocate, synchronise or read device memory.
namespace te_jax::sm90 {

// Whether the current device is SM90 and TMA can address the problem's matrices.
bool Supports(const GroupedGemm& problem);
bool Supports(const GroupedWeightGrad& problem);

// `scratch` has the size that cc/base/scratch.h gives, and any contents. `sm_margin` SMs stay free.
Status Launch(const GroupedGemm& problem, void* scratch, int sm_margin, cudaStream_t stream);
Status Launch(const GroupedWeightGrad& problem, void* scratch, int sm_margin, cudaStream_t stream);

}  // namespace te_jax::sm90
