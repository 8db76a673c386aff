#pragma once

#include <cstdint>

#include "cuda/gemm/portable/instructions.cuh"
#include "cuda/gemm/portable/operand.cuh"

namespace te_jax::portable {

inline constexpr int kStages = 3;
inline constexpr int kStageBytes = 2 * kOperandBytes;
inline constexpr int kSharedBytes = kStages * kStageBytes;
static_assert(kSharedBytes <= 99 * 1024, "SM86, SM89 and SM120 give a block no more");

// A warp's quarter of the tile, as mma.sync's 16x8 tiles.
struct WarpSums {
  float tiles[kFragments][2 * kFragments][4];

  __device__ static int FirstRow() { return threadIdx.x / 32 % 2 * kWarpTileSize; }
  __device__ static int FirstColumn() { return threadIdx.x / 64 * kWarpTileSize; }
};

// Adds the product of two operands to `sums`. Shared memory is free again when it returns.
template <typename T, Contiguous kLhs, Contiguous kRhs, bool kAligned>
__device__ __forceinline__ void Multiply(const Operand<T>& lhs, const Operand<T>& rhs,
                                         int64_t depth, void* shared, WarpSums& sums) {
  using LhsLayout = StageLayout<T, kLhs>;
  using RhsLayout = StageLayout<T, kRhs>;
  constexpr int kDepth = LhsLayout::kDepth;
  if (depth == 0) return;

  StageWriter<LhsLayout, kAligned> lhs_writer(lhs);
  StageWriter<RhsLayout, kAligned> rhs_writer(rhs);
  const FragmentReader<LhsLayout, Side::kLeft> lhs_reader(WarpSums::FirstRow());
  const FragmentReader<RhsLayout, Side::kRight> rhs_reader(WarpSums::FirstColumn());
  const auto stage_depth = [](int64_t left) {
    return static_cast<int>(Min<int64_t>(left, kDepth));
  };

  const uint32_t first_stage = __cvta_generic_to_shared(shared);
  const uint32_t last_stage = first_stage + (kStages - 1) * kStageBytes;
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) {
    const uint32_t stage = first_stage + i * kStageBytes;
    lhs_writer.Write(stage, stage_depth(depth - i * kDepth));
    rhs_writer.Write(stage + kOperandBytes, stage_depth(depth - i * kDepth));
    CommitCopies();
  }
  WaitForCopies<kStages - 2>();
  __syncthreads();

  // Each step reads the next one's fragments before it multiplies its own.
  uint32_t a[2][kFragments][4], b[2][kFragments][4];
  uint32_t reading = first_stage, writing = last_stage;
  lhs_reader.Read(reading, 0, a[0]);
  rhs_reader.Read(reading + kOperandBytes, 0, b[0]);

#pragma unroll 1
  for (; depth > 0; depth -= kDepth) {
    const int depth_to_write = stage_depth(depth - (kStages - 1) * kDepth);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == kSteps - 1) {
        // Past this barrier the next stage has arrived and no warp will read this one again.
        CommitCopies();
        WaitForCopies<kStages - 2>();
        __syncthreads();
        writing = reading;
        reading = reading == last_stage ? first_stage : reading + kStageBytes;
      }
      const int now = step % 2, next = 1 - now;
      lhs_reader.Read(reading, (step + 1) % kSteps, a[next]);
      rhs_reader.Read(reading + kOperandBytes, (step + 1) % kSteps, b[next]);
      if (step == 0) lhs_writer.Write(writing, depth_to_write);
      if (step == 1) rhs_writer.Write(writing + kOperandBytes, depth_to_write);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * kFragments; ++j) {
          const uint32_t* pair = &b[now][j / 2][j % 2 * 2];
          MultiplyAdd<T>(a[now][i], pair[0], pair[1], sums.tiles[i][j]);
        }
      }
    }
  }
  WaitForCopies<0>();
  __syncthreads();
}

}  // namespace te_jax::portable
