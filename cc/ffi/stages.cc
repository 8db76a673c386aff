#include "cc/ffi/stages.h"

#include "cc/ffi/buffers.h"

namespace te_jax {
namespace {

ffi::Error Refuse() {
  return {ffi::ErrorCode::kFailedPrecondition,
          "This program calls the kernels of another version of te_jax, which may mean something "
          "else in this one. Install the version that made it, or export again with this one."};
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Refuse, ffi::Ffi::BindInstantiate());
XLA_FFI_DEFINE_HANDLER(kExecute, Refuse, ffi::Ffi::Bind());

}  // namespace

XLA_FFI_Error* RefuseToInstantiate(XLA_FFI_CallFrame* frame) { return kInstantiate(frame); }
XLA_FFI_Error* RefuseToExecute(XLA_FFI_CallFrame* frame) { return kExecute(frame); }

}  // namespace te_jax
