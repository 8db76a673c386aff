#include <cuda_runtime_api.h>

#include <cstdint>

#include "cc/base/scratch.h"
#include "cc/ffi/buffers.h"
#include "cc/ffi/registry.h"
#include "cuda/sm90/experts.h"

namespace te_jax {
namespace {

using ffi::AnyBuffer;
using ffi::Result;

// The operands and attributes that every stage has.
struct Sorted {
  AnyBuffer sizes;
  AnyBuffer slots;
  int32_t top_k;

  int64_t experts() const { return sizes.element_count(); }
  int64_t rows() const { return slots.element_count(); }

  Status Decode(int64_t tokens, Groups* groups, RowSlots* row_slots) const {
    TE_RETURN_IF_ERROR(CheckBuffer(slots, "row_slots", ffi::S32, {kAnySize}));
    if (top_k < 1) return Status::InvalidArgument("top_k must be positive");
    TE_RETURN_IF_ERROR(CheckAtMost(tokens * top_k, "the number of slots", kMaxRows));
    *row_slots = {static_cast<const int32_t*>(slots.untyped_data()), top_k, int32_t(tokens)};
    TE_RETURN_IF_ERROR(CheckBuffer(sizes, "group_sizes", ffi::S32, {kAnySize}));
    TE_RETURN_IF_ERROR(CheckAtMost(experts(), "the number of experts", kMaxGroups));
    TE_RETURN_IF_ERROR(CheckAtMost(rows(), "the number of rows", kMaxRows));
    *groups = {static_cast<const int32_t*>(sizes.untyped_data()), nullptr, int32_t(experts()),
               int32_t(experts()), int32_t(rows())};
    return Status::Ok();
  }
};

Status CheckOptional(AnyBuffer buffer, const char* name, ffi::DataType type,
                     std::initializer_list<int64_t> shape) {
  return buffer.element_count() ? CheckBuffer(buffer, name, type, shape) : Status::Ok();
}

// Fills in what ExpertsUp and ExpertsDownGrad share, from the tokens [T, H] and the rows [R, F].
template <typename Problem>
Status DecodeActivationStage(AnyBuffer tokens, AnyBuffer rows, const Sorted& sorted,
                             int32_t activation, Problem* problem, int64_t* width) {
  TE_RETURN_IF_ERROR(CheckShape(tokens, "the tokens", {kAnySize, kAnySize}));
  TE_RETURN_IF_ERROR(DecodeDType(tokens, "the tokens", &problem->type));
  TE_RETURN_IF_ERROR(
      CheckBuffer(rows, "the activations", tokens.element_type(), {sorted.rows(), kAnySize}));
  TE_RETURN_IF_ERROR(
      CheckAtMost(uint32_t(activation), "activation", int64_t(Activation::kSquaredRelu)));
  problem->activation = Activation(activation);
  problem->hidden_size = tokens.dimensions()[1];
  problem->expert_size = rows.dimensions()[1];
  *width = problem->expert_size * (IsGated(problem->activation) ? 2 : 1);
  return sorted.Decode(tokens.dimensions()[0], &problem->groups, &problem->row_slots);
}

template <typename Problem>
Status Launch(const Problem& problem, AnyBuffer scratch, int64_t scratch_bytes, int32_t sm_margin,
              cudaStream_t stream) {
  TE_RETURN_IF_ERROR(CheckBuffer(scratch, "the scratch", ffi::U8, {scratch_bytes}));
  if (sm90::Supports(problem)) {
    return sm90::Launch(problem, scratch.untyped_data(), sm_margin, stream);
  }
  return Status::InvalidArgument(
      "te_jax's fused experts need compute capability 9.0, 16-bit operands and sizes that are "
      "multiples of 8. To compile for another GPU, set te_jax.config.compute_capability.");
}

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
  p.accumulate = initial.element_count() > 0;
  if (p.accumulate && initial.untyped_data() != p.out) {
    return Status::InvalidArgument("initial must be aliased to the result");
  }
  problem.gather_lhs = gather_lhs;
  TE_RETURN_IF_ERROR(
      sorted.Decode((gather_lhs ? lhs : rhs).dimensions()[0], &p.groups, &problem.row_slots));
  return Launch(problem, *scratch,
                WeightGradScratchBytes(sorted.experts(), sorted.rows(), p.k, p.n), sm_margin,
                stream);
}

// Binds kArgs operands and kResults results.
template <int kArgs, int kResults>
auto BindBuffers() {
  if constexpr (kResults > 0) {
    return BindBuffers<kArgs, kResults - 1>().template Ret<AnyBuffer>();
  } else if constexpr (kArgs > 0) {
    return BindBuffers<kArgs - 1, 0>().template Arg<AnyBuffer>();
  } else {
    return ffi::Ffi::Bind();
  }
}

template <int kArgs, int kResults, typename Attribute>
auto BindStage(const char* attribute) {
  return BindBuffers<kArgs, kResults>()
      .template Attr<Attribute>(attribute)
      .template Attr<int32_t>("top_k")
      .template Attr<int32_t>("sm_margin")
      .template Ctx<ffi::PlatformStream<cudaStream_t>>();
}

template <auto kStage>
constexpr auto kHandler = [](auto... args) { return ToError(kStage(args...)); };

TE_REGISTER_HANDLER(te_experts_up, "CUDA", kHandler<Up>, (BindStage<6, 3, int32_t>("activation")),
                    {ffi::Traits::kCmdBufferCompatible});

TE_REGISTER_HANDLER(te_experts_down_grad, "CUDA", kHandler<DownGrad>,
                    (BindStage<6, 4, int32_t>("activation")), {ffi::Traits::kCmdBufferCompatible});

TE_REGISTER_HANDLER(te_experts_weight_grad, "CUDA", kHandler<WeightGrad>,
                    (BindStage<5, 2, bool>("gather_lhs")), {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace te_jax
