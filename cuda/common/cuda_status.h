#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "cc/base/status.h"

namespace te_jax {

// `what` names the call or the kernel in the message.
inline Status ToStatus(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return Status::Ok();
  return Status::Internal(std::string(what) + " failed: " + cudaGetErrorString(error));
}

}  // namespace te_jax

#define TE_RETURN_IF_CUDA_ERROR(...) \
  TE_RETURN_IF_ERROR(::te_jax::ToStatus((__VA_ARGS__), #__VA_ARGS__))
