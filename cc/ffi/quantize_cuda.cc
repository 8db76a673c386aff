#include <cuda_runtime_api.h>

#include "cc/base/fp8.h"
#include "cc/ffi/buffers.h"
#include "cc/ffi/registry.h"
#include "cuda/fp8/quantize.h"

namespace te_jax {
namespace {

using ffi::AnyBuffer;
using ffi::Result;

int64_t Blocks(int64_t extent) { return CeilDiv<int64_t>(extent, kFp8Block); }
int64_t Padded(int64_t extent) { return RoundUp<int64_t>(extent, kFp8Alignment); }

Status DecodeRows(AnyBuffer x, AnyBuffer slot_rows, AnyBuffer values, AnyBuffer scales,
                  fp8::QuantizeRows* p) {
  TE_RETURN_IF_ERROR(DecodeDType(x, "x", &p->type));
  TE_RETURN_IF_ERROR(CheckShape(x, "x", {kAnySize, kAnySize}));
  p->x = x.untyped_data();
  p->slot_rows = static_cast<const int32_t*>(OptionalData(slot_rows));
  p->values = static_cast<uint8_t*>(values.untyped_data());
  p->scales = static_cast<float*>(scales.untyped_data());
  p->tokens = x.dimensions()[0];
  p->k = x.dimensions()[1];
  if (p->slot_rows) {
    TE_RETURN_IF_ERROR(CheckBuffer(slot_rows, "slot_rows", ffi::S32, {p->tokens, kAnySize}));
    p->top_k = slot_rows.dimensions()[1];
  }
  TE_RETURN_IF_ERROR(CheckBuffer(values, "values", ffi::F8E4M3FN,
                                 {p->slot_rows ? kAnySize : p->tokens, Padded(p->k)}));
  p->rows = values.dimensions()[0];
  return CheckBuffer(scales, "scales", ffi::F32, {Blocks(p->k), p->rows});
}

Status DecodeWeights(AnyBuffer weights, AnyBuffer values, AnyBuffer scales, bool gated,
                     fp8::QuantizeWeights* p) {
  TE_RETURN_IF_ERROR(DecodeDType(weights, "weights", &p->type));
  TE_RETURN_IF_ERROR(CheckShape(weights, "weights", {kAnySize, kAnySize, kAnySize}));
  p->weights = weights.untyped_data();
  p->values = static_cast<uint8_t*>(values.untyped_data());
  p->scales = static_cast<float*>(scales.untyped_data());
  p->groups = weights.dimensions()[0];
  p->k = weights.dimensions()[1];
  p->n = weights.dimensions()[2];
  p->parts = gated ? 2 : 1;
  if (p->n % p->parts) return Status::InvalidArgument("gated weights must have an even N");
  TE_RETURN_IF_ERROR(CheckBuffer(values, "values", ffi::F8E4M3FN, {p->groups, p->n, Padded(p->k)}));
  return CheckBuffer(scales, "scales", ffi::F32,
                     {p->groups, p->parts * Blocks(p->n / p->parts), Blocks(p->k)});
}

ffi::Error QuantizeRows(AnyBuffer x, AnyBuffer slot_rows, Result<AnyBuffer> values,
                        Result<AnyBuffer> scales, cudaStream_t stream) {
  fp8::QuantizeRows problem{};
  const Status status = DecodeRows(x, slot_rows, *values, *scales, &problem);
  return ToError(status.ok() ? fp8::Launch(problem, stream) : status);
}

ffi::Error QuantizeWeights(AnyBuffer weights, Result<AnyBuffer> values, Result<AnyBuffer> scales,
                           bool gated, cudaStream_t stream) {
  fp8::QuantizeWeights problem;
  const Status status = DecodeWeights(weights, *values, *scales, gated, &problem);
  return ToError(status.ok() ? fp8::Launch(problem, stream) : status);
}

TE_REGISTER_HANDLER(te_quantize_rows_v2, "CUDA", QuantizeRows,
                    ffi::Ffi::Bind()
                        .Arg<AnyBuffer>()
                        .Arg<AnyBuffer>()
                        .Ret<AnyBuffer>()
                        .Ret<AnyBuffer>()
                        .Ctx<ffi::PlatformStream<cudaStream_t>>(),
                    {ffi::Traits::kCmdBufferCompatible});

TE_REGISTER_HANDLER(te_quantize_weights_v2, "CUDA", QuantizeWeights,
                    ffi::Ffi::Bind()
                        .Arg<AnyBuffer>()
                        .Ret<AnyBuffer>()
                        .Ret<AnyBuffer>()
                        .Attr<bool>("gated")
                        .Ctx<ffi::PlatformStream<cudaStream_t>>(),
                    {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace te_jax
