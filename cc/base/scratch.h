#pragma once

#include <cstdint>

namespace te_jax {

// Room for a V2 kernel's tile counter and its tables, which take at most 64 bytes a group.
constexpr int64_t GroupedGemmScratchBytes(int64_t groups) { return 256 * (18 + groups / 4); }

// A group too long for its few tiles to fill the GPU is summed in pieces, each of which leaves an
// fp32 tile of 256x256 in the scratch. That cannot pay with few rows, or with many tiles a group.
inline constexpr int kMaxPartialTiles = 198;
inline constexpr int64_t kPartialTileBytes = 256 * 256 * sizeof(float);

constexpr bool WeightGradMaySplit(int64_t m, int64_t k, int64_t n) {
  return m >= 8192 && k * n <= 256 * 256 * 256;
}

constexpr int64_t WeightGradScratchBytes(int64_t groups, int64_t m, int64_t k, int64_t n) {
  return GroupedGemmScratchBytes(groups) +
         (WeightGradMaySplit(m, k, n) ? kMaxPartialTiles * kPartialTileBytes : 0);
}

}  // namespace te_jax
