#pragma once

#include "xla/ffi/api/c_api.h"

// Handlers that serve many targets.
namespace te_jax {

// The stages of a target that belongs to another version of te_jax. The first stops compilation.
XLA_FFI_Error* RefuseToInstantiate(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* RefuseToExecute(XLA_FFI_CallFrame* frame);

// The initialize stage of a CUDA target, in builds with CUDA. Before each run of a program, XLA
// calls that stage for all of its targets, also those in CUDA graphs and in branches not taken.
XLA_FFI_Error* InitializeCuda(XLA_FFI_CallFrame* frame);

}  // namespace te_jax
