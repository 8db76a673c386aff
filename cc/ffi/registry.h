#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace te_jax {

struct Handler {
  const char* name;
  const char* platform;  // As `jax.ffi.register_ffi_target` spells it.
  XLA_FFI_Handler* execute;
  XLA_FFI_Handler* initialize;  // If null, a CUDA target gets `InitializeCuda`.
};

// Every handler that is linked in. A library that registers one must be `alwayslink`.
inline std::vector<Handler>& Handlers() {
  static auto* handlers = new std::vector<Handler>;
  return *handlers;
}

}  // namespace te_jax
