#include "cc/base/scratch.h"
#include "cc/ffi/grouped_gemm_buffers.h"
#include "cc/ffi/registry.h"
#include "cc/ffi/sm90/support.h"

namespace te_jax::hopper {
namespace {

Status Up(AnyBuffer x, AnyBuffer wi, AnyBuffer bi, AnyBuffer sizes, AnyBuffer slots,
          AnyBuffer input_weights, Result<AnyBuffer> act, Result<AnyBuffer> pre,
          Result<AnyBuffer> scratch, int32_t activation, int32_t top_k, int32_t sm_margin,
          cudaStream_t stream) {
  const Sorted sorted{sizes, slots, top_k};
  ExpertsUp p{x.untyped_data(),    wi.untyped_data(),
              OptionalData(bi),    static_cast<const float*>(OptionalData(input_weights)),
              act->untyped_data(), const_cast<void*>(OptionalData(*pre))};
  int64_t width;
  TE_RETURN_IF_ERROR(DecodeActivationStage(x, *act, sorted, activation, &p, &width));
  TE_RETURN_IF_ERROR(sorted.Decode(x.dimensions()[0], &p.groups, &p.row_slots));
  TE_RETURN_IF_ERROR(DecodeDType(x, "x", &p.type));
  const ffi::DataType type = x.element_type();
  TE_RETURN_IF_ERROR(CheckBuffer(wi, "wi", type, {sorted.experts(), p.hidden_size, width}));
  TE_RETURN_IF_ERROR(CheckOptional(bi, "bi", type, {sorted.experts(), width}));
  TE_RETURN_IF_ERROR(
      CheckOptional(input_weights, "weights", ffi::F32, {p.row_slots.tokens, top_k}));
  TE_RETURN_IF_ERROR(CheckOptional(*pre, "the pre-activations", type, {sorted.rows(), width}));
  return Launch(p, *scratch, GroupedGemmScratchBytes(sorted.experts()), sm_margin, stream);
}

Status DownGrad(AnyBuffer dy, AnyBuffer wo, AnyBuffer pre, AnyBuffer sizes, AnyBuffer slots,
                AnyBuffer weights, Result<AnyBuffer> dpre, Result<AnyBuffer> weighted_act,
                Result<AnyBuffer> parts, Result<AnyBuffer> scratch, int32_t activation,
                int32_t top_k, int32_t sm_margin, cudaStream_t stream) {
  const Sorted sorted{sizes, slots, top_k};
  ExpertsDownGrad p{dy.untyped_data(),
                    wo.untyped_data(),
                    pre.untyped_data(),
                    static_cast<const float*>(OptionalData(weights)),
                    dpre->untyped_data(),
                    weighted_act->untyped_data(),
                    static_cast<float*>(parts->untyped_data())};
  int64_t width;
  TE_RETURN_IF_ERROR(DecodeActivationStage(dy, *weighted_act, sorted, activation, &p, &width));
  TE_RETURN_IF_ERROR(sorted.Decode(dy.dimensions()[0], &p.groups, &p.row_slots));
  TE_RETURN_IF_ERROR(DecodeDType(dy, "dy", &p.type));
  const ffi::DataType type = dy.element_type();
  const int64_t num_parts = CeilDiv<int64_t>(p.expert_size, kWeightGradientColumns);
  TE_RETURN_IF_ERROR(CheckBuffer(wo, "wo", type, {sorted.experts(), p.expert_size, p.hidden_size}));
  TE_RETURN_IF_ERROR(CheckBuffer(pre, "the pre-activations", type, {sorted.rows(), width}));
  TE_RETURN_IF_ERROR(CheckBuffer(*dpre, "their gradient", type, {sorted.rows(), width}));
  TE_RETURN_IF_ERROR(CheckOptional(weights, "weights", ffi::F32, {p.row_slots.tokens, top_k}));
  TE_RETURN_IF_ERROR(CheckBuffer(*parts, "the partial sums", ffi::F32, {num_parts, sorted.rows()}));
  return Launch(p, *scratch, GroupedGemmScratchBytes(sorted.experts()), sm_margin, stream);
}

Status WeightGrad(AnyBuffer lhs, AnyBuffer rhs, AnyBuffer sizes, AnyBuffer slots, AnyBuffer initial,
                  Result<AnyBuffer> out, Result<AnyBuffer> scratch, bool gather_lhs, int32_t top_k,
                  int32_t sm_margin, cudaStream_t stream) {
  const Sorted sorted{sizes, slots, top_k};
  ExpertsWeightGrad problem{{lhs.untyped_data(), rhs.untyped_data(), out->untyped_data()}};
  GroupedWeightGrad& p = problem.product;
  TE_RETURN_IF_ERROR(DecodeDType(lhs, "lhs", &p.in_type));
  TE_RETURN_IF_ERROR(CheckShape(lhs, "lhs", {gather_lhs ? kAnySize : sorted.rows(), kAnySize}));
  TE_RETURN_IF_ERROR(CheckBuffer(rhs, "rhs", lhs.element_type(),
                                 {gather_lhs ? sorted.rows() : kAnySize, kAnySize}));
  p.out_type = p.in_type;
  p.k = lhs.dimensions()[1];
  p.n = rhs.dimensions()[1];
  TE_RETURN_IF_ERROR(
      CheckBuffer(*out, "the result", lhs.element_type(), {sorted.experts(), p.k, p.n}));
  TE_RETURN_IF_ERROR(DecodeInitial(initial, *out, &p.accumulate));
  problem.gather_lhs = gather_lhs;
  TE_RETURN_IF_ERROR(
      sorted.Decode((gather_lhs ? lhs : rhs).dimensions()[0], &p.groups, &problem.row_slots));
  return Launch(problem, *scratch,
                WeightGradScratchBytes(sorted.experts(), sorted.rows(), p.k, p.n), sm_margin,
                stream);
}

TE_REGISTER_HANDLER(te_experts_up, "CUDA", kHandler<Up>, (BindStage<6, 3, int32_t>("activation")),
                    {ffi::Traits::kCmdBufferCompatible});

TE_REGISTER_HANDLER(te_experts_down_grad, "CUDA", kHandler<DownGrad>,
                    (BindStage<6, 4, int32_t>("activation")), {ffi::Traits::kCmdBufferCompatible});

TE_REGISTER_HANDLER(te_experts_weight_grad, "CUDA", kHandler<WeightGrad>,
                    (BindStage<5, 2, bool>("gather_lhs")), {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace te_jax::hopper
