#pragma once

#include <vector>

#include "xla/ffi/api/ffi.h"

namespace te_jax {

namespace ffi = xla::ffi;

struct Handler {
  const char* name;
  const char* platform;  // As `jax.ffi.register_ffi_target` spells it.
  XLA_FFI_Handler* function;
};

// Every handler that is linked in. A library that registers one must be `alwayslink`.
inline std::vector<Handler>& Handlers() {
  static auto* handlers = new std::vector<Handler>;
  return *handlers;
}

}  // namespace te_jax

// Defines the FFI target `name` at namespace scope. The other arguments are the function, its
// binding and, optionally, its traits:
//
//   TE_REGISTER_HANDLER(te_scale, "CUDA", Scale, ffi::Ffi::Bind().Arg<ffi::AnyBuffer>(),
//                       {ffi::Traits::kCmdBufferCompatible});
#define TE_REGISTER_HANDLER(name, platform, ...)         \
  XLA_FFI_DEFINE_HANDLER(name##_handler, __VA_ARGS__);   \
  [[maybe_unused]] static const bool name##_registered = \
      (::te_jax::Handlers().push_back({#name, platform, name##_handler}), true)
