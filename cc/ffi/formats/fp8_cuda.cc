#include "cc/base/fp8.h"
#include "cc/ffi/handler.h"
#include "cuda/formats/fp8.h"

namespace te_jax::formats {
namespace {

Status DecodeRows(fp8::QuantizeRows* p, Buffer x, Buffer slot_rows, Result values, Result scales) {
  TE_RETURN_IF_ERROR(DecodeDType(x, "x", &p->type));
  TE_RETURN_IF_ERROR(CheckShape(x, "x", {kAnySize, kAnySize}));
  p->x = Data(x);
  p->slot_rows = Data<int32_t>(slot_rows);
  p->values = Data<uint8_t>(*values);
  p->scales = Data<float>(*scales);
  p->tokens = Dim(x, 0);
  p->k = Dim(x, 1);
  if (p->slot_rows) {
    TE_RETURN_IF_ERROR(CheckBuffer(slot_rows, "slot_rows", ffi::S32, {p->tokens, kAnySize}));
    p->top_k = Dim(slot_rows, 1);
  }
  TE_RETURN_IF_ERROR(CheckBuffer(*values, "values", ffi::F8E4M3FN,
                                 {p->slot_rows ? kAnySize : p->tokens, Fp8Padded(p->k)}));
  p->rows = Dim(*values, 0);
  return CheckBuffer(*scales, "scales", ffi::F32, {Fp8Blocks(p->k), p->rows});
}

Status DecodeWeights(fp8::QuantizeWeights* p, Buffer matrices, Result values, Result scales,
                     bool gated) {
  TE_RETURN_IF_ERROR(DecodeDType(matrices, "the matrices", &p->type));
  TE_RETURN_IF_ERROR(CheckShape(matrices, "the matrices", {kAnySize, kAnySize, kAnySize}));
  p->matrices = Data(matrices);
  p->values = Data<uint8_t>(*values);
  p->scales = Data<float>(*scales);
  p->groups = Dim(matrices, 0);
  p->k = Dim(matrices, 1);
  p->n = Dim(matrices, 2);
  p->parts = gated ? 2 : 1;
  if (p->n % p->parts) return Status::InvalidArgument("gated matrices must have an even N");
  TE_RETURN_IF_ERROR(
      CheckBuffer(*values, "values", ffi::F8E4M3FN, {p->groups, p->n, Fp8Padded(p->k)}));
  return CheckBuffer(*scales, "scales", ffi::F32,
                     {p->groups, p->parts * Fp8Blocks(p->n / p->parts), Fp8Blocks(p->k)});
}

TE_CUDA_HANDLER(te_quantize_rows_v2, Decoder(DecodeRows).Then(fp8::Launch));
TE_CUDA_HANDLER(te_quantize_weights_v2, Decoder(DecodeWeights, "gated").Then(fp8::Launch));

}  // namespace
}  // namespace te_jax::formats
