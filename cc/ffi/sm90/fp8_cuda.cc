#include "cc/base/scratch.h"
#include "cc/ffi/grouped_gemm_buffers.h"
#include "cc/ffi/registry.h"
#include "cc/ffi/sm90/support.h"

namespace te_jax::hopper {
namespace {

int64_t Blocks(int64_t size) { return CeilDiv<int64_t>(size, kFp8Block); }

// Checks rows [M, K] and weights [G, N, K], with their scales.
Status DecodeOperands(AnyBuffer rows, AnyBuffer row_scales, AnyBuffer weights,
                      AnyBuffer weight_scales, const Groups& groups, int64_t n,
                      int64_t column_blocks, Fp8Scales* scales) {
  TE_RETURN_IF_ERROR(CheckBuffer(rows, "the rows", ffi::F8E4M3FN, {groups.rows, kAnySize}));
  const int64_t k = rows.dimensions()[1];
  TE_RETURN_IF_ERROR(CheckBuffer(weights, "the weights", ffi::F8E4M3FN, {groups.count, n, k}));
  TE_RETURN_IF_ERROR(
      CheckBuffer(row_scales, "the rows' scales", ffi::F32, {Blocks(k), groups.rows}));
  *scales = {static_cast<const float*>(row_scales.untyped_data()),
             static_cast<const float*>(weight_scales.untyped_data())};
  return CheckBuffer(weight_scales, "the weights' scales", ffi::F32,
                     {groups.count, column_blocks, Blocks(k)});
}

Status Product(AnyBuffer lhs, AnyBuffer lhs_scales, AnyBuffer rhs, AnyBuffer rhs_scales,
               AnyBuffer sizes, AnyBuffer offset, AnyBuffer bias, Result<AnyBuffer> out,
               Result<AnyBuffer> scratch, int32_t sm_margin, cudaStream_t stream) {
  Fp8GroupedGemm problem{
      {lhs.untyped_data(), rhs.untyped_data(), OptionalData(bias), out->untyped_data()}};
  GroupedGemm& p = problem.product;
  TE_RETURN_IF_ERROR(CheckShape(*out, "the result", {kAnySize, kAnySize}));
  TE_RETURN_IF_ERROR(DecodeDType(*out, "the result", &p.out_type));
  TE_RETURN_IF_ERROR(CheckShape(rhs, "rhs", {kAnySize, kAnySize, kAnySize}));
  const int64_t groups = rhs.dimensions()[0];
  p.k = rhs.dimensions()[2];
  p.n = out->dimensions()[1];
  p.transpose_rhs = true;
  TE_RETURN_IF_ERROR(DecodeGroups(sizes, offset, groups, out->dimensions()[0], &p.groups));
  TE_RETURN_IF_ERROR(DecodeOperands(lhs, lhs_scales, rhs, rhs_scales, p.groups, p.n, Blocks(p.n),
                                    &problem.scales));
  TE_RETURN_IF_ERROR(CheckOptional(bias, "bias", out->element_type(), {groups, p.n}));
  return Launch(problem, *scratch, GroupedGemmScratchBytes(groups), sm_margin, stream);
}

Status Up(AnyBuffer rows, AnyBuffer row_scales, AnyBuffer wi, AnyBuffer wi_scales, AnyBuffer bi,
          AnyBuffer sizes, AnyBuffer slots, AnyBuffer input_weights, Result<AnyBuffer> act,
          Result<AnyBuffer> act_scales, Result<AnyBuffer> pre, Result<AnyBuffer> scratch,
          int32_t activation, int32_t top_k, int32_t sm_margin, cudaStream_t stream) {
  const Sorted sorted{sizes, slots, top_k};
  Fp8ExpertsUp problem{{rows.untyped_data(), wi.untyped_data(), OptionalData(bi),
                        static_cast<const float*>(OptionalData(input_weights)), act->untyped_data(),
                        const_cast<void*>(OptionalData(*pre))}};
  problem.act_scales = static_cast<float*>(act_scales->untyped_data());
  ExpertsUp& p = problem.up;
  int64_t width;
  TE_RETURN_IF_ERROR(DecodeActivationStage(rows, *act, sorted, activation, &p, &width));
  TE_RETURN_IF_ERROR(DecodeDType(*pre, "the pre-activations", &p.type));
  // The rows are sorted already, so the slots serve only to find the weights.
  TE_RETURN_IF_ERROR(CheckOptional(input_weights, "weights", ffi::F32, {kAnySize, top_k}));
  const int64_t tokens = p.input_weights ? input_weights.dimensions()[0] : 1;
  TE_RETURN_IF_ERROR(sorted.Decode(tokens, &p.groups, &p.row_slots));
  const int64_t blocks = Blocks(p.expert_size);
  TE_RETURN_IF_ERROR(DecodeOperands(rows, row_scales, wi, wi_scales, p.groups, width,
                                    IsGated(p.activation) ? 2 * blocks : blocks, &problem.scales));
  const ffi::DataType type = pre->element_type();
  TE_RETURN_IF_ERROR(CheckOptional(bi, "bi", type, {sorted.experts(), width}));
  TE_RETURN_IF_ERROR(CheckOptional(*pre, "the pre-activations", type, {sorted.rows(), width}));
  TE_RETURN_IF_ERROR(
      CheckBuffer(*act_scales, "the activations' scales", ffi::F32, {blocks, sorted.rows()}));
  return Launch(problem, *scratch, GroupedGemmScratchBytes(sorted.experts()), sm_margin, stream);
}

TE_REGISTER_HANDLER(
    te_grouped_gemm_fp8, "CUDA", kHandler<Product>,
    (BindBuffers<7, 2>().Attr<int32_t>("sm_margin").Ctx<ffi::PlatformStream<cudaStream_t>>()),
    {ffi::Traits::kCmdBufferCompatible});

TE_REGISTER_HANDLER(te_experts_up_fp8, "CUDA", kHandler<Up>,
                    (BindStage<8, 4, int32_t>("activation")), {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace te_jax::hopper
