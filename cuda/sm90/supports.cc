#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "cuda/common/device.h"
#include "cuda/sm90/experts.h"
#include "cuda/sm90/fp8.h"
#include "cuda/sm90/grouped_gemm.h"

namespace te_jax::sm90 {
namespace {

// TMA needs rows that start on 16 bytes, and its coordinates are 32-bit.
bool IsAligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }
bool IsRowLength(int64_t size) { return size > 0 && size % 8 == 0 && size < kMaxRows; }

bool SupportsProduct(const Groups& groups, int64_t k, int64_t n, DType type,
                     std::initializer_list<const void*> buffers) {
  DeviceInfo device;
  return CurrentDevice(&device).ok() && device.compute_capability == 90 && SizeOf(type) == 2 &&
         groups.rows > 0 && groups.count > 0 && IsRowLength(k) && IsRowLength(n) &&
         std::all_of(buffers.begin(), buffers.end(), IsAligned);
}

}  // namespace

bool Supports(const GroupedGemm& p) {
  return SupportsProduct(p.groups, p.k, p.n, p.in_type, {p.lhs, p.rhs, p.out});
}

bool Supports(const GroupedWeightGrad& p) {
  return p.groups.count * p.k <= kMaxRows &&
         SupportsProduct(p.groups, p.k, p.n, p.in_type, {p.lhs, p.rhs, p.out});
}

bool Supports(const ExpertsUp& p) {
  return p.row_slots.tokens > 0 && SupportsProduct(p.groups, p.hidden_size, p.expert_size, p.type,
                                                   {p.x, p.wi, p.bi, p.act, p.pre});
}

bool Supports(const ExpertsDownGrad& p) {
  return p.row_slots.tokens > 0 && SupportsProduct(p.groups, p.hidden_size, p.expert_size, p.type,
                                                   {p.dy, p.wo, p.pre, p.dpre, p.weighted_act});
}

bool Supports(const ExpertsWeightGrad& p) { return p.row_slots.tokens > 0 && Supports(p.product); }

bool Supports(const Fp8GroupedGemm& problem) {
  const GroupedGemm& p = problem.product;
  return p.k % kFp8Alignment == 0 && p.out_type != DType::kF64 &&
         SupportsProduct(p.groups, p.k, p.n, DType::kBF16, {p.lhs, p.rhs, p.out});
}

bool Supports(const Fp8ExpertsUp& problem) {
  return problem.up.hidden_size % kFp8Alignment == 0 && Supports(problem.up);
}

}  // namespace te_jax::sm90
