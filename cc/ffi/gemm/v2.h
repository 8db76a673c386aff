#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cc/base/scratch.h"
#include "cc/ffi/buffers.h"
#include "cuda/sm90/products.h"

// What the launchers of V2's products share, the fused stages of the experts among them.
namespace te_jax::gemm {

template <typename Problem>
Status CheckScratch(const Problem& problem, Buffer scratch) {
  return CheckBuffer(scratch, "the scratch", ffi::U8, {ScratchBytes(problem)});
}

// Runs the wgmma kernel, or says why it cannot. Python has made the choice; nothing here falls
// back.
template <typename Problem>
Status LaunchWgmma(const Problem& problem, Result scratch, int32_t sm_margin, cudaStream_t stream) {
  TE_RETURN_IF_ERROR(CheckScratch(problem, *scratch));
  TE_RETURN_IF_ERROR(sm90::Check(problem));
  TE_RETURN_IF_ERROR(sm90::CheckDevice());
  return sm90::Launch(problem, {Data(*scratch), sm_margin, stream});
}

}  // namespace te_jax::gemm
