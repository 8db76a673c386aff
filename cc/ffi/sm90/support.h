#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>

#include "cc/ffi/buffers.h"
#include "cc/ffi/grouped_gemm_buffers.h"
#include "cuda/sm90/experts.h"
#include "cuda/sm90/fp8.h"

// What the handlers that only Hopper serves have in common.
namespace te_jax::hopper {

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
    return DecodeGroups(sizes, experts(), rows(), groups);
  }
};

inline Status CheckOptional(AnyBuffer buffer, const char* name, ffi::DataType type,
                            std::initializer_list<int64_t> shape) {
  return buffer.element_count() ? CheckBuffer(buffer, name, type, shape) : Status::Ok();
}

// Fills in the sizes that ExpertsUp and ExpertsDownGrad share, from the left operand [., H] and the
// activations [R, F].
template <typename Problem>
Status DecodeActivationStage(AnyBuffer lhs, AnyBuffer rows, const Sorted& sorted,
                             int32_t activation, Problem* problem, int64_t* width) {
  TE_RETURN_IF_ERROR(CheckShape(lhs, "the tokens", {kAnySize, kAnySize}));

  TE_RETURN_IF_ERROR(
      CheckBuffer(rows, "the activations", lhs.element_type(), {sorted.rows(), kAnySize}));
  TE_RETURN_IF_ERROR(
      CheckAtMost(uint32_t(activation), "activation", int64_t(Activation::kSquaredRelu)));
  problem->activation = Activation(activation);
  problem->hidden_size = lhs.dimensions()[1];
  problem->expert_size = rows.dimensions()[1];
  *width = problem->expert_size * (IsGated(problem->activation) ? 2 : 1);
  return Status::Ok();
}

template <typename Problem>
Status Launch(const Problem& problem, AnyBuffer scratch, int64_t scratch_bytes, int32_t sm_margin,
              cudaStream_t stream) {
  TE_RETURN_IF_ERROR(CheckBuffer(scratch, "the scratch", ffi::U8, {scratch_bytes}));
  if (sm90::Supports(problem)) {
    return sm90::Launch(problem, scratch.untyped_data(), sm_margin, stream);
  }
  return Status::InvalidArgument(
      "This te_jax kernel needs compute capability 9.0, and rows of whole 16-byte vectors. "
      "To compile for another GPU, set te_jax.config.compute_capability.");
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

}  // namespace te_jax::hopper
