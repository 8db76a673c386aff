#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90.hpp>

#include "cuda/sm90/elements.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace te_jax::sm90 {

// A block's share of an FP8 tile is two by four patches of 64x64, and each warpgroup has a line of
// four: down a strip with Split::kColumns, and across the strips with Split::kRows.
template <Split kSplit>
struct Patches : Geometry<kSplit> {
  static constexpr int kCount = 4;
  static constexpr bool kDown = kSplit == Split::kColumns;

  // `warp` counts the math warps. Both are numbered within the block.
  __device__ static int RowBlock(int warp, int patch) { return kDown ? patch : warp / 4; }
  __device__ static int Strip(int warp, int patch) { return kDown ? warp / 4 : patch; }

  // The first of the 16 rows that a warp has of a patch.
  __device__ static int Top(int warp, int patch) {
    return RowBlock(warp, patch) * kBlockSize + warp % 4 * 16;
  }
};

// A math thread's part of its patches: two rows, 8 apart, and of every 8 columns two. Sum i lies in
// the second row if bit 1 of i is set.
template <Split kSplit>
struct Fp8Accumulators {
  using P = Patches<kSplit>;
  static constexpr int kPerPatch = 32;

  float sums[P::kCount * kPerPatch];

  // As in Accumulators.
  template <typename Visit>
  __device__ __forceinline__ void ForEachColumn(const Share& share, int warp, Visit visit) {
    const int first = (P::FirstStrip(share) + P::Strip(warp, 0)) * kBlockSize + Lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < P::kCount * kPerPatch / kPerColumn; ++i) {
      visit(sums + i / 2 * 4 + i % 2, first + i / 2 * 8 + i % 2);
    }
  }
  static constexpr int kPerColumn = P::kDown ? 2 * P::kCount : 2;
  __device__ static constexpr int Index(int i) { return i / 2 * kPerPatch + i % 2 * 2; }
  __device__ static int Row(int warp, int i) {
    return P::Top(warp, i / 2) + i % 2 * 8 + Lane() / 4;
  }

  // Adds one step's product to a patch, with a factor for each of the thread's two rows.
  __device__ __forceinline__ void Add(int patch, float (&product)[kPerPatch], float2 factors) {
    FenceRegisters(product);
#pragma unroll
    for (int i = 0; i < kPerPatch; ++i) {
      float& sum = sums[patch * kPerPatch + i];
      sum += (i / 2 % 2 ? factors.y : factors.x) * product[i];
      cute::warpgroup_fence_operand(sum);
    }
  }

  // Rounds the tile to T and hands it to the epilogue. A chunk may have no rows of this warp's, but
  // every warp signs it off, to stay in step.
  template <typename T, typename Shared>
  __device__ __forceinline__ void Send(int chunks, Shared& shared, int warp,
                                       uint32_t& position) const {
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      if (chunk >= chunks) return;
      shared.chunks.WaitEmpty(position);
#pragma unroll
      for (int patch = 0; patch < P::kCount; ++patch) {
        if (chunk == (P::kDown ? patch : warp / 2)) Write<T>(warp, patch, shared.ChunkAt(position));
      }
      ArriveForWarp(shared.chunks.Full(position++));
    }
  }

 private:
  template <typename T>
  __device__ __forceinline__ void Write(int warp, int patch, Chunk& chunk) const {
    const int row = P::Top(warp, patch) % P::kChunkRows + Lane() % 16;
    Vector* vectors = chunk.rows[P::Strip(warp, patch) * P::kChunkRows + row];
    // One stmatrix moves 16 columns.
#pragma unroll
    for (int move = 0; move < 4; ++move) {
      const float* s = sums + patch * kPerPatch + 8 * move;
      cute::SM90_U32x4_STSM_N::copy(
          Pack<T>(s[0], s[1]), Pack<T>(s[2], s[3]), Pack<T>(s[4], s[5]), Pack<T>(s[6], s[7]),
          reinterpret_cast<cute::uint128_t&>(vectors[Swizzle(row, 2 * move + Lane() / 16)]));
    }
  }
};

}  // namespace te_jax::sm90
