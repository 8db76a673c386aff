#include "cc/ffi/buffers.h"
#include "cc/ffi/stages.h"
#include "cuda/common/loading.h"

namespace te_jax {
namespace {

ffi::Error Initialize() { return ToError(LoadKernels()); }

XLA_FFI_DEFINE_HANDLER(kInitialize, Initialize, ffi::Ffi::BindInitialize());

}  // namespace

XLA_FFI_Error* InitializeCuda(XLA_FFI_CallFrame* frame) { return kInitialize(frame); }

}  // namespace te_jax
