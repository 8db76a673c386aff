#pragma once

#include <cstdint>

#include "cc/base/experts.h"
#include "cc/base/fp8.h"
#include "cc/base/gemm.h"

namespace te_jax {

// Room for a V2 kernel's tile counter and its tables, which take at most 64 bytes a group.
constexpr int64_t GroupedGemmScratchBytes(int64_t groups) { return 256 * (18 + groups / 4); }

// A group too long for its few tiles to fill the GPU is summed in pieces, each of which leaves an
// fp32 tile of 256x256 in the scratch. That cannot pay with few rows, or with many tiles a group.
inline constexpr int kMaxPartialTiles = 198;
inline constexpr int64_t kPartialTileBytes = 256 * 256 * sizeof(float);

constexpr bool WeightGradMayUsePieces(int64_t m, int64_t k, int64_t n) {
  return m >= 8192 && k * n <= 256 * 256 * 256;
}

constexpr int64_t WeightGradScratchBytes(int64_t groups, int64_t m, int64_t k, int64_t n) {
  return GroupedGemmScratchBytes(groups) +
         (WeightGradMayUsePieces(m, k, n) ? kMaxPartialTiles * kPartialTileBytes : 0);
}

// The scratch of each problem.
inline int64_t ScratchBytes(const GroupedGemm& p) {
  return GroupedGemmScratchBytes(p.groups.count);
}
inline int64_t ScratchBytes(const GroupedWeightGrad& p) {
  return WeightGradScratchBytes(p.groups.count, p.groups.rows, p.k, p.n);
}
inline int64_t ScratchBytes(const ExpertsUp& p) { return GroupedGemmScratchBytes(p.groups.count); }
inline int64_t ScratchBytes(const ExpertsDownGrad& p) {
  return GroupedGemmScratchBytes(p.groups.count);
}
inline int64_t ScratchBytes(const ExpertsProduct& p) { return ScratchBytes(p.product); }
inline int64_t ScratchBytes(const ExpertsWeightGrad& p) { return ScratchBytes(p.product); }
inline int64_t ScratchBytes(const Fp8GroupedGemm& p) { return ScratchBytes(p.product); }
inline int64_t ScratchBytes(const Fp8ExpertsUp& p) { return ScratchBytes(p.up); }
inline int64_t ScratchBytes(const Fp8ExpertsDownGrad& p) { return ScratchBytes(p.down_grad); }

}  // namespace te_jax
