#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cstdint>

#include "cc/base/fp8.h"
#include "cuda/sm90/pipeline.cuh"

// How one step's scales get from memory to the math threads.
namespace te_jax::sm90 {

// A math thread's: for its two rows, and for the two halves of the tile's columns.
struct ThreadScales {
  float2 rows;
  float2 columns;

  __device__ float2 FactorsOf(int strip) const {
    const float column = strip * kBlockSize < kFp8Block ? columns.x : columns.y;
    return {rows.x * column, rows.y * column};
  }
};

// A block's, in shared memory.
struct StepScales {
  static constexpr int kRows = Geometry<Divided::kRows>::kMaxHeight;

  float2 rows[kRows / 2];  // Rows r and r + 8 of each 16, as a math thread has them.
  float2 columns;

  __device__ ThreadScales Of(int warp) const { return {rows[warp * 8 + Lane() / 4], columns}; }
};

// Copies scales with cp.async, since a group's first row is not aligned as TMA would need.
class ScaleLoader {
 public:
  void Init(const Fp8Scales& scales, int32_t rows, const Strips& strips) {
    scales_ = scales;
    rows_ = rows;
    tile_stride_ = strips.tile_stride / kFp8Block;
    half_stride_ = strips.IsGated() ? 0 : 1;
    column_blocks_ = Fp8Blocks(strips.Width());
  }

  // Called by a whole warp.
  __device__ __forceinline__ void Load(const Share& share, int step, StepScales& to) const {
    const int own_row = Lane() / 16 * 16 + Lane() % 2 * 8 + Lane() / 2 % 8;
    const float* own = scales_.rows + int64_t{step} * rows_ + share.rows.begin + own_row;
#pragma unroll
    for (int top = 0; top < StepScales::kRows; top += kWarpSize) {
      Copy(&to.rows->x + top + Lane(), own + top, top + own_row < share.rows.size);
    }
    const int block = share.tile.column * tile_stride_ + Lane() * half_stride_;
    // A group has few scales, so 32 bits hold these, and every step pays for fewer instructions.
    const int stride = scales_.matrices.stride, in_group = block * share.Blocks() + step;
    const float* view = static_cast<const float*>(scales_.matrices[Lane()]);
    Copy(&to.columns.x + Lane(), view + int64_t{share.tile.group} * stride + in_group,
         Lane() < 2 && block < column_blocks_);
  }

 private:
  __device__ static void Copy(float* to, const float* from, bool wanted) {
    cutlass::arch::cp_async<sizeof(float), cutlass::arch::CacheOperation::Always>(to, from, wanted);
  }

  Fp8Scales scales_;
  int32_t rows_;
  int32_t column_blocks_;  // Of a group's matrix, or of each of its halves.
  // Half h of the tile in column c has block c * tile_stride_ + h * half_stride_ of view h.
  int32_t tile_stride_;
  int32_t half_stride_;
};

}  // namespace te_jax::sm90
