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

Status DecodeRows(AnyBuffer x, AnyBuffer slots, AnyBuffer values, AnyBuffer scales, int32_t top_k,
                  fp8::QuantizeRows* p) {
  TE_RETURN_IF_ERROR(DecodeDType(x, "x", &p->type));
  TE_RETURN_IF_ERROR(CheckShape(x, "x", {kAnySize, kAnySize}));
  TE_RETURN_IF_ERROR(CheckBuffer(slots, "row_slots", ffi::S32, {kAnySize}));
  if (top_k < 1) return Status::InvalidArgument("top_k must be positive");
  p->x = x.untyped_data();
  p->slots = static_cast<const int32_t*>(OptionalData(slots));
  p->values = static_cast<uint8_t*>(values.untyped_data());
  p->scales = static_cast<float*>(scales.untyped_data());
  p->tokens = x.dimensions()[0];
  p->rows = p->slots ? slots.dimensions()[0] : p->tokens;
  p->k = x.dimensions()[1];
  p->top_k = top_k;
  TE_RETURN_IF_ERROR(CheckBuffer(values, "values", ffi::F8E4M3FN, {p->rows, Padded(p->k)}));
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

ffi::Error QuantizeRows(AnyBuffer x, AnyBuffer slots, Result<AnyBuffer> values,
                        Result<AnyBuffer> scales, int32_t top_k, cudaStream_t stream) {
  fp8::QuantizeRows problem;
  const Status status = DecodeRows(x, slots, *values, *scales, top_k, &problem);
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
                        .Attr<int32_t>("top_k")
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
