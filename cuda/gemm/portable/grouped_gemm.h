#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/gemm.h"
#include "cc/base/status.h"

// The V2 grouped GEMM for SM80 and every later GPU: bf16, fp16 or fp32 (as TF32) of any shape and
// alignment. Launches never allocate, synchronise or read device memory.
namespace te_jax::portable {

// `scratch` has the size that cc/base/scratch.h gives, and any contents.
Status Launch(const GroupedGemm& problem, void* scratch, cudaStream_t stream);
Status Launch(const GroupedWeightGrad& problem, void* scratch, cudaStream_t stream);

}  // namespace te_jax::portable
