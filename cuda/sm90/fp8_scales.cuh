#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cstdint>

#include "cc/base/fp8.h"
#include "cuda/sm90/fp8_accumulators.cuh"
#include "cuda/sm90/pipeline.cuh"

// How one step's scales get from memory to the math threads.
namespace te_jax::sm90 {

inline constexpr int kStripsPerScale = kFp8Block / kBlockSize;

// A block's, in shared memory.
template <Split kSplit>
struct StepScales {
  using P = Patches<kSplit>;

  float2 rows[P::kMaxHeight / 2];  // Rows r and r + 8 of each 16, as a math thread has them.
  float columns[P::kStrips / kStripsPerScale];

  // What a math thread multiplies its two rows of a patch by.
  __device__ float2 Factors(int warp, int patch) const {
    const float2 pair = rows[P::Top(warp, patch) / 2 + Lane() / 4];
    const float column = columns[P::kDown ? 0 : patch / kStripsPerScale];
    return {pair.x * column, pair.y * column};
  }
};

// Copies scales with cp.async, since a group's first row is not aligned as TMA would need.
template <Split kSplit>
class ScaleLoader {
  using G = Geometry<kSplit>;

 public:
  void Init(const Fp8Scales& scales, int32_t rows, const Strips& strips) {
    scales_ = scales;
    rows_ = rows;
    tile_stride_ = strips.tile_stride / kFp8Block;
    // A gated weight's up half starts a block of its own.
    half_stride_ = CeilDiv(strips.half_stride, kFp8Block);
    column_blocks_ = strips.IsGated() ? 2 * half_stride_ : CeilDiv(strips.columns, kFp8Block);
  }

  // Called by a whole warp.
  __device__ __forceinline__ void Load(const Share& share, int step, StepScales<kSplit>& to) const {
    const int own_row = Lane() / 16 * 16 + Lane() % 2 * 8 + Lane() / 2 % 8;
    const float* own = scales_.rows + int64_t{step} * rows_ + share.rows.begin + own_row;
#pragma unroll
    for (int top = 0; top < G::kMaxHeight; top += kWarpSize) {
      Copy(&to.rows->x + top + Lane(), own + top, top + own_row < share.rows.size);
    }
    const int half = G::FirstStrip(share) / kStripsPerScale + Lane();
    const int block = share.tile.column * tile_stride_ + half * half_stride_;
    const int64_t first = (int64_t{share.tile.group} * column_blocks_ + block) * share.Blocks();
    Copy(to.columns + Lane(), scales_.weights + first + step,
         Lane() < G::kStrips / kStripsPerScale && block < column_blocks_);
  }

 private:
  __device__ static void Copy(float* to, const float* from, bool wanted) {
    cutlass::arch::cp_async<sizeof(float), cutlass::arch::CacheOperation::Always>(to, from, wanted);
  }

  Fp8Scales scales_;
  int32_t rows_;
  int32_t column_blocks_;  // Of a group's weights.
  // Half h of the tile in column c has block c * tile_stride_ + h * half_stride_.
  int32_t tile_stride_;
  int32_t half_stride_;
};

}  // namespace te_jax::sm90
