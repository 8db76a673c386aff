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

// Values that are absent are not written, and neither are their scales.
Status DecodeArray(const fp8::QuantizeWeights& p, Buffer matrices, Buffer values, Buffer scales,
                   fp8::QuantizeWeights::Array* array) {
  array->matrices = Data(matrices);
  if (!IsPresent(values)) return Status::Ok();
  array->values = Data<uint8_t>(values);
  array->scales = Data<float>(scales);
  TE_RETURN_IF_ERROR(
      CheckBuffer(values, "values", ffi::F8E4M3FN, {p.groups, Dim(matrices, 2), Fp8Padded(p.k)}));
  return CheckBuffer(scales, "scales", ffi::F32,
                     {p.groups, p.parts_per_array * Fp8Blocks(p.part_size), Fp8Blocks(p.k)});
}

// `up` is absent, or the second part. With `gated`, both parts are in `matrices`.
Status DecodeWeights(fp8::QuantizeWeights* p, Buffer matrices, Buffer up, Result values,
                     Result scales, Result up_values, Result up_scales, Result transposed_values,
                     Result transposed_scales, bool gated) {
  TE_RETURN_IF_ERROR(DecodeDType(matrices, "the matrices", &p->type));
  TE_RETURN_IF_ERROR(CheckShape(matrices, "the matrices", {kAnySize, kAnySize, kAnySize}));
  const int64_t n = Dim(matrices, 2);
  if (gated && (n % 2 || IsPresent(up))) {
    return Status::InvalidArgument("gated matrices must be one array with an even N");
  }
  p->groups = Dim(matrices, 0);
  p->k = Dim(matrices, 1);
  p->parts = gated || IsPresent(up) ? 2 : 1;
  p->parts_per_array = gated ? 2 : 1;
  p->part_size = n / p->parts_per_array;
  TE_RETURN_IF_ERROR(DecodeArray(*p, matrices, *values, *scales, &p->arrays[0]));
  if (IsPresent(up)) {
    TE_RETURN_IF_ERROR(
        CheckBuffer(up, "the up half", matrices.element_type(), {p->groups, p->k, n}));
    TE_RETURN_IF_ERROR(DecodeArray(*p, up, *up_values, *up_scales, &p->arrays[1]));
  }
  if (!IsPresent(*transposed_values)) return Status::Ok();
  p->transposed_values = Data<uint8_t>(*transposed_values);
  p->transposed_scales = Data<float>(*transposed_scales);
  TE_RETURN_IF_ERROR(
      CheckBuffer(*transposed_values, "the transposed values", ffi::F8E4M3FN,
                  {p->groups, p->k, p->parts, Fp8PaddedPart(p->part_size, p->parts)}));
  return CheckBuffer(*transposed_scales, "the transposed scales", ffi::F32,
                     {p->groups, Fp8Blocks(p->k), p->parts, Fp8Blocks(p->part_size)});
}

TE_CUDA_HANDLER(te_quantize_rows_v2, Decoder(DecodeRows).Then(fp8::Launch));
TE_CUDA_HANDLER(te_quantize_weights_v2, Decoder(DecodeWeights, "gated").Then(fp8::Launch));

}  // namespace
}  // namespace te_jax::formats
