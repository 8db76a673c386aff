#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/status.h"
#include "cc/ffi/buffers.h"
#include "cc/ffi/registry.h"

namespace te_jax {

// A handler that takes what `decode` takes, and then the stream.
template <typename Problem, typename... Arguments>
auto CudaHandler(Status (*decode)(Problem*, Arguments...),
                 Status (*launch)(const Problem&, cudaStream_t)) {
  return [decode, launch](Arguments... arguments, cudaStream_t stream) {
    Problem problem;
    const Status status = decode(&problem, arguments...);
    return ToError(status.ok() ? launch(problem, stream) : status);
  };
}

}  // namespace te_jax

// Registers the target `name`, which CUDA graphs may capture, from the functions Bind<Problem>,
// Decode<Problem> and Launch in scope.
#define TE_REGISTER_CUDA(name, Problem)                                         \
  TE_REGISTER_HANDLER(name, "CUDA", CudaHandler(Decode##Problem, Launch),       \
                      Bind##Problem().Ctx<ffi::PlatformStream<cudaStream_t>>(), \
                      {ffi::Traits::kCmdBufferCompatible})
