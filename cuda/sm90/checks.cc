#include <cstdint>
#include <initializer_list>
#include <string>

#include "cuda/common/device.h"
#include "cuda/sm90/products.h"

namespace te_jax::sm90 {
namespace {

constexpr int kVectorBytes = 16;
constexpr int kVectorOf16Bits = kVectorBytes / 2;

Status Needs(const std::string& what) {
  return Status::InvalidArgument("the wgmma kernel needs " + what);
}

// TMA needs rows that start on 16 bytes, and its coordinates are 32-bit.
Status CheckLength(int64_t size, const char* name, int multiple = kVectorOf16Bits) {
  if (size > 0 && size % multiple == 0 && size < kMaxRows) return Status::Ok();
  return Needs(std::string(name) + " to be a positive multiple of " + std::to_string(multiple) +
               " below 2^30, not " + std::to_string(size));
}

Status Check16Bits(DType type) {
  return SizeOf(type) == 2 ? Status::Ok() : Needs("bfloat16 or float16");
}

Status CheckOperands(const Groups& groups, std::initializer_list<const void*> buffers) {
  if (groups.rows == 0 || groups.count == 0) return Needs("at least one row and one group");
  for (const void* buffer : buffers) {
    if (reinterpret_cast<uintptr_t>(buffer) % kVectorBytes)
      return Needs("buffers aligned to 16 bytes");
  }
  return Status::Ok();
}

// What a separate gate adds to a product: `size` is F, and `up` the other half's buffer.
Status CheckUpHalf(const Groups& groups, int64_t size, const void* up) {
  TE_RETURN_IF_ERROR(CheckLength(2 * size, "2F"));
  return CheckOperands(groups, {up});
}

Status CheckUpdate(const Groups& groups, const Update& update) {
  if (!update.rows) return Status::Ok();
  TE_RETURN_IF_ERROR(CheckLength(update.rank, "LoRA's rank"));
  return CheckOperands(groups, {update.rows, update.matrices.gate, update.matrices.up});
}

Status CheckTokens(const RowSlots& row_slots) {
  return row_slots.tokens > 0 ? Status::Ok() : Needs("at least one token");
}

template <typename Problem>
Status CheckProduct(const Problem& p, int k_multiple = kVectorOf16Bits) {
  TE_RETURN_IF_ERROR(CheckLength(p.k, "K", k_multiple));
  TE_RETURN_IF_ERROR(CheckLength(p.n, "N"));
  return CheckOperands(p.groups, {p.lhs, p.rhs, p.out});
}

template <typename Problem>
Status CheckStage(const Problem& p, std::initializer_list<const void*> buffers) {
  TE_RETURN_IF_ERROR(Check16Bits(p.type));
  TE_RETURN_IF_ERROR(CheckLength(p.hidden_size, "H"));
  TE_RETURN_IF_ERROR(CheckLength(p.expert_size, "F"));
  TE_RETURN_IF_ERROR(CheckUpdate(p.groups, p.update));
  return CheckOperands(p.groups, buffers);
}

}  // namespace

Status CheckDevice() {
  DeviceInfo device;
  TE_RETURN_IF_ERROR(CurrentDevice(&device));
  const int found = device.compute_capability;
  if (found == 90) return Status::Ok();
  return Needs("compute capability 9.0, but the GPU has " + std::to_string(found / 10) + "." +
               std::to_string(found % 10) +
               ". To compile for it, set te_jax.config.compute_capability.");
}

Status Check(const GroupedGemm& p) {
  TE_RETURN_IF_ERROR(Check16Bits(p.in_type));
  return CheckProduct(p);
}

Status Check(const GroupedWeightGrad& p) {
  TE_RETURN_IF_ERROR(Check16Bits(p.in_type));
  TE_RETURN_IF_ERROR(CheckProduct(p));
  return p.groups.count * p.k <= kMaxRows ? Status::Ok() : Needs("G x K to be at most 2^30");
}

Status Check(const Fp8GroupedGemm& p) {
  if (p.product.out_type == DType::kF64) return Needs("a result narrower than float64");
  return CheckProduct(p.product, kFp8Alignment);
}

Status Check(const ExpertsUp& p) {
  TE_RETURN_IF_ERROR(CheckTokens(p.row_slots));
  return CheckStage(p, {p.x, p.wi.gate, p.wi.up, p.bi.gate, p.bi.up, p.act, p.pre});
}

Status Check(const Fp8ExpertsUp& p) {
  TE_RETURN_IF_ERROR(CheckLength(p.up.hidden_size, "H", kFp8Alignment));
  TE_RETURN_IF_ERROR(CheckLength(p.up.expert_size, "F", kFp8Alignment));
  return Check(p.up);
}

Status Check(const ExpertsDownGrad& p) {
  TE_RETURN_IF_ERROR(CheckTokens(p.row_slots));
  return CheckStage(p, {p.dy, p.wo, p.pre, p.dpre, p.weighted_act});
}

Status Check(const Fp8ExpertsDownGrad& p) {
  TE_RETURN_IF_ERROR(CheckLength(p.down_grad.hidden_size, "H", kFp8Alignment));
  TE_RETURN_IF_ERROR(CheckOperands(p.down_grad.groups, {p.dpre_values}));
  return Check(p.down_grad);
}

Status Check(const ExpertsProduct& p) {
  TE_RETURN_IF_ERROR(Check(p.product));
  TE_RETURN_IF_ERROR(CheckUpdate(p.product.groups, p.update));
  return p.up ? CheckUpHalf(p.product.groups, p.product.k, p.up) : Status::Ok();
}

Status Check(const ExpertsWeightGrad& p) {
  TE_RETURN_IF_ERROR(CheckTokens(p.row_slots));
  TE_RETURN_IF_ERROR(Check(p.product));
  return p.out_up ? CheckUpHalf(p.product.groups, p.product.n, p.out_up) : Status::Ok();
}

}  // namespace te_jax::sm90
