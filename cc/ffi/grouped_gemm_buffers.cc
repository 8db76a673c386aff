#include "cc/ffi/grouped_gemm_buffers.h"

namespace te_jax {
namespace {

// The operands share a type. The result has it too, or is fp32 if they are narrower.
Status DecodeTypes(ffi::AnyBuffer lhs, ffi::AnyBuffer rhs, ffi::AnyBuffer out, DType* in_type,
                   DType* out_type) {
  TE_RETURN_IF_ERROR(DecodeDType(lhs, "lhs", in_type));
  TE_RETURN_IF_ERROR(CheckType(rhs, "rhs", lhs.element_type()));
  TE_RETURN_IF_ERROR(DecodeDType(out, "the result", out_type));
  if (SizeOf(*in_type) == 2 && *out_type == DType::kF32) return Status::Ok();
  return CheckType(out, "the result", lhs.element_type());
}

}  // namespace

Status DecodeGroups(ffi::AnyBuffer sizes, int64_t count, int64_t rows, Groups* groups) {
  TE_RETURN_IF_ERROR(CheckBuffer(sizes, "group_sizes", ffi::S32, {kAnySize}));
  TE_RETURN_IF_ERROR(CheckAtMost(sizes.element_count(), "the length of group_sizes", kMaxGroups));
  TE_RETURN_IF_ERROR(CheckAtMost(count, "the number of groups", kMaxGroups));
  TE_RETURN_IF_ERROR(CheckAtMost(rows, "the number of rows", kMaxRows));
  *groups = {static_cast<const int32_t*>(sizes.untyped_data()), nullptr,
             int32_t(sizes.element_count()), int32_t(count), int32_t(rows)};
  return Status::Ok();
}

Status DecodeGroups(ffi::AnyBuffer sizes, ffi::AnyBuffer offset, int64_t count, int64_t rows,
                    Groups* groups) {
  TE_RETURN_IF_ERROR(DecodeGroups(sizes, count, rows, groups));
  groups->offset = static_cast<const int32_t*>(OptionalData(offset));
  return groups->offset ? CheckBuffer(offset, "group_offset", ffi::S32, {1}) : Status::Ok();
}

Status DecodeInitial(ffi::AnyBuffer initial, ffi::AnyBuffer out, bool* accumulate) {
  *accumulate = initial.element_count() > 0;
  if (*accumulate && initial.untyped_data() != out.untyped_data()) {
    return Status::InvalidArgument("initial must be aliased to the result");
  }
  return Status::Ok();
}

Status DecodeGroupedGemm(ffi::AnyBuffer lhs, ffi::AnyBuffer rhs, ffi::AnyBuffer sizes,
                         ffi::AnyBuffer offset, ffi::AnyBuffer bias, ffi::AnyBuffer out,
                         bool transpose_rhs, GroupedGemm* problem) {
  TE_RETURN_IF_ERROR(DecodeTypes(lhs, rhs, out, &problem->in_type, &problem->out_type));
  TE_RETURN_IF_ERROR(CheckShape(lhs, "lhs", {kAnySize, kAnySize}));
  const int64_t m = lhs.dimensions()[0], k = lhs.dimensions()[1];
  TE_RETURN_IF_ERROR(CheckShape(out, "the result", {m, kAnySize}));
  const int64_t n = out.dimensions()[1];
  TE_RETURN_IF_ERROR(transpose_rhs ? CheckShape(rhs, "rhs", {kAnySize, n, k})
                                   : CheckShape(rhs, "rhs", {kAnySize, k, n}));
  const int64_t g = rhs.dimensions()[0];
  if (bias.element_count())
    TE_RETURN_IF_ERROR(CheckBuffer(bias, "bias", out.element_type(), {g, n}));
  problem->lhs = lhs.untyped_data();
  problem->rhs = rhs.untyped_data();
  problem->bias = OptionalData(bias);
  problem->out = out.untyped_data();
  problem->k = k;
  problem->n = n;
  problem->transpose_rhs = transpose_rhs;
  return DecodeGroups(sizes, offset, g, m, &problem->groups);
}

Status DecodeWeightGrad(ffi::AnyBuffer lhs, ffi::AnyBuffer rhs, ffi::AnyBuffer sizes,
                        ffi::AnyBuffer offset, ffi::AnyBuffer initial, ffi::AnyBuffer out,
                        GroupedWeightGrad* problem) {
  TE_RETURN_IF_ERROR(DecodeTypes(lhs, rhs, out, &problem->in_type, &problem->out_type));
  TE_RETURN_IF_ERROR(CheckShape(lhs, "lhs", {kAnySize, kAnySize}));
  const int64_t m = lhs.dimensions()[0], k = lhs.dimensions()[1];
  TE_RETURN_IF_ERROR(CheckShape(rhs, "rhs", {m, kAnySize}));
  const int64_t n = rhs.dimensions()[1];
  TE_RETURN_IF_ERROR(CheckShape(out, "the result", {kAnySize, k, n}));
  TE_RETURN_IF_ERROR(DecodeInitial(initial, out, &problem->accumulate));
  problem->lhs = lhs.untyped_data();
  problem->rhs = rhs.untyped_data();
  problem->out = out.untyped_data();
  problem->k = k;
  problem->n = n;
  return DecodeGroups(sizes, offset, out.dimensions()[0], m, &problem->groups);
}

}  // namespace te_jax
