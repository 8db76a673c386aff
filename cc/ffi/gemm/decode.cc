#include "cc/ffi/gemm/decode.h"

namespace te_jax::gemm {
namespace {

// The local groups are those from `offset` on.
Status DecodeLocalGroups(Buffer sizes, Buffer offset, int64_t count, int64_t rows, Groups* groups) {
  TE_RETURN_IF_ERROR(DecodeGroups(sizes, count, rows, groups));
  groups->offset = Data<int32_t>(offset);
  return CheckOptional(offset, "group_offset", ffi::S32, {1});
}

}  // namespace

Status DecodeTypes(Buffer lhs, Buffer rhs, Buffer out, DType* in_type, DType* out_type) {
  TE_RETURN_IF_ERROR(DecodeDType(lhs, "lhs", in_type));
  TE_RETURN_IF_ERROR(CheckType(rhs, "rhs", lhs.element_type()));
  TE_RETURN_IF_ERROR(DecodeDType(out, "the result", out_type));
  if (SizeOf(*in_type) == 2 && *out_type == DType::kF32) return Status::Ok();
  return CheckType(out, "the result", lhs.element_type());
}

Status DecodeGroups(Buffer sizes, int64_t count, int64_t rows, Groups* groups) {
  TE_RETURN_IF_ERROR(CheckBuffer(sizes, "group_sizes", ffi::S32, {kAnySize}));
  TE_RETURN_IF_ERROR(CheckAtMost(Dim(sizes, 0), "the length of group_sizes", kMaxGroups));
  TE_RETURN_IF_ERROR(CheckAtMost(count, "the number of groups", kMaxGroups));
  TE_RETURN_IF_ERROR(CheckAtMost(rows, "the number of rows", kMaxRows));
  *groups = {Data<int32_t>(sizes), nullptr, int32_t(Dim(sizes, 0)), int32_t(count), int32_t(rows)};
  return Status::Ok();
}

Status CheckFp8Rows(Buffer values, Buffer scales, int64_t m, int64_t k) {
  TE_RETURN_IF_ERROR(CheckBuffer(values, "the rows", ffi::F8E4M3FN, {m, k}));
  return CheckBuffer(scales, "the rows' scales", ffi::F32, {Fp8Blocks(k), m});
}

Status DecodeGroupedGemm(GroupedGemm* problem, Buffer lhs, Buffer rhs, Buffer sizes, Buffer offset,
                         Buffer bias, Result out, bool transpose_rhs) {
  TE_RETURN_IF_ERROR(DecodeTypes(lhs, rhs, *out, &problem->in_type, &problem->out_type));
  TE_RETURN_IF_ERROR(CheckShape(lhs, "lhs", {kAnySize, kAnySize}));
  const int64_t m = Dim(lhs, 0), k = Dim(lhs, 1);
  TE_RETURN_IF_ERROR(CheckShape(*out, "the result", {m, kAnySize}));
  const int64_t n = Dim(*out, 1);
  TE_RETURN_IF_ERROR(transpose_rhs ? CheckShape(rhs, "rhs", {kAnySize, n, k})
                                   : CheckShape(rhs, "rhs", {kAnySize, k, n}));
  const int64_t g = Dim(rhs, 0);
  TE_RETURN_IF_ERROR(CheckOptional(bias, "bias", out->element_type(), {g, n}));
  problem->lhs = Data(lhs);
  problem->rhs = Data(rhs);
  problem->bias = Data(bias);
  problem->out = Data(*out);
  problem->k = k;
  problem->n = n;
  problem->transpose_rhs = transpose_rhs;
  return DecodeLocalGroups(sizes, offset, g, m, &problem->groups);
}

Status DecodeWeightGrad(GroupedWeightGrad* problem, Buffer lhs, Buffer rhs, Buffer sizes,
                        Buffer offset, Buffer initial, Result out) {
  TE_RETURN_IF_ERROR(DecodeTypes(lhs, rhs, *out, &problem->in_type, &problem->out_type));
  TE_RETURN_IF_ERROR(CheckShape(lhs, "lhs", {kAnySize, kAnySize}));
  const int64_t m = Dim(lhs, 0), k = Dim(lhs, 1);
  TE_RETURN_IF_ERROR(CheckShape(rhs, "rhs", {m, kAnySize}));
  const int64_t n = Dim(rhs, 1);
  TE_RETURN_IF_ERROR(CheckShape(*out, "the result", {kAnySize, k, n}));
  TE_RETURN_IF_ERROR(CheckAliased(initial, "initial", *out));
  problem->lhs = Data(lhs);
  problem->rhs = Data(rhs);
  problem->out = Data(*out);
  problem->k = k;
  problem->n = n;
  problem->accumulate = IsPresent(initial);
  return DecodeLocalGroups(sizes, offset, Dim(*out, 0), m, &problem->groups);
}

Status DecodeFp8GroupedGemm(Fp8GroupedGemm* problem, Buffer lhs, Buffer lhs_scales, Buffer rhs,
                            Buffer rhs_scales, Buffer sizes, Buffer offset, Buffer bias,
                            Result out) {
  GroupedGemm& product = problem->product;
  TE_RETURN_IF_ERROR(CheckShape(*out, "the result", {kAnySize, kAnySize}));
  TE_RETURN_IF_ERROR(DecodeDType(*out, "the result", &product.out_type));
  const int64_t m = Dim(*out, 0), n = Dim(*out, 1);
  TE_RETURN_IF_ERROR(CheckBuffer(rhs, "rhs", ffi::F8E4M3FN, {kAnySize, n, kAnySize}));
  const int64_t g = Dim(rhs, 0), k = Dim(rhs, 2);
  TE_RETURN_IF_ERROR(
      CheckBuffer(rhs_scales, "rhs's scales", ffi::F32, {g, Fp8Blocks(n), Fp8Blocks(k)}));
  TE_RETURN_IF_ERROR(CheckFp8Rows(lhs, lhs_scales, m, k));
  TE_RETURN_IF_ERROR(CheckOptional(bias, "bias", out->element_type(), {g, n}));
  product.lhs = Data(lhs);
  product.rhs = Data(rhs);
  product.bias = Data(bias);
  product.out = Data(*out);
  product.k = k;
  product.n = n;
  product.transpose_rhs = true;
  problem->scales = {Data<float>(lhs_scales),
                     Halves::Ungated(Data(rhs_scales), Fp8Blocks(n) * Fp8Blocks(k))};
  return DecodeLocalGroups(sizes, offset, g, m, &product.groups);
}

}  // namespace te_jax::gemm
