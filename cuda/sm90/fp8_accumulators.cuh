#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90.hpp>

#include "cuda/common/elements.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace te_jax::sm90 {

// A math thread's part of an FP8 tile. Its warp has 16 whole rows. The thread has two of them,
// 8 apart, and of every 8 columns two: four sums, the first row's pair and then the second's.
struct Fp8Accumulators : Geometry<Divided::kRows> {
  static constexpr int kWarpRows = 16;
  static constexpr int kPerStrip = 32;

  float sums[kStrips * kPerStrip];

  __device__ explicit Fp8Accumulators(Chunk* chunk_slots) : chunk_slots_(chunk_slots) {}

  // As in Accumulators.
  template <typename Visit>
  __device__ __forceinline__ void ForEachColumn(const Share&, int /*warp*/, Visit visit) {
#pragma unroll
    for (int i = 0; i < kStrips * kPerStrip / kPerColumn; ++i) {
      visit(sums + i / 2 * 4 + i % 2, i / 2 * 8 + Lane() % 4 * 2 + i % 2);
    }
  }
  static constexpr int kPerColumn = 2;
  __device__ static constexpr int Index(int i) { return 2 * i; }
  __device__ static int Row(int warp, int i) { return warp * kWarpRows + i * 8 + Lane() / 4; }

  // In assembly, or the compiler makes a second set of registers for the zeros.
  __device__ __forceinline__ void Clear() {
#pragma unroll
    for (float& sum : sums) asm volatile("mov.f32 %0, 0f00000000;" : "+f"(sum));
  }

  // Adds one step's product to a strip, with a factor for each of the thread's two rows.
  __device__ __forceinline__ void Add(int strip, float (&product)[kPerStrip], float2 factors) {
    FenceRegisters(product);
#pragma unroll
    for (int i = 0; i < kPerStrip; ++i) {
      float& sum = sums[strip * kPerStrip + i];
      sum += (i / 2 % 2 ? factors.y : factors.x) * product[i];
      cute::warpgroup_fence_operand(sum);
    }
  }

  // Rounds the tile to T and hands it to the epilogue. A warp's rows lie in one chunk, but every
  // warp signs them all off, to stay in step.
  template <typename T, typename Shared>
  __device__ __forceinline__ void Send(int chunks, Shared& shared, int warp,
                                       uint32_t& position) const {
    if (chunks == 0) return;
    shared.chunks.WaitEmpty(position + chunks - 1);  // Slots are emptied in order.
    if (const int chunk = warp / kWarpsPerChunk; chunk < chunks) {
      Write<T>(shared.ChunkAt(position + chunk), warp % kWarpsPerChunk * kWarpRows);
    }
    __syncwarp();
    if (Lane() < chunks) shared.chunks.Full(position + Lane()).arrive();
    position += chunks;
  }

  // For an epilogue that is sent no chunks: rounds the warp's rows to T, and leaves them in the
  // chunk slots, where `StagedVector` gives a lane its vector of each. No other warp touches them.
  template <typename T>
  __device__ __forceinline__ void Stage(int warp) const {
    __syncwarp();
    Write<T>(chunk_slots_[warp / kWarpsPerChunk], warp % kWarpsPerChunk * kWarpRows);
    __syncwarp();
  }

  __device__ __forceinline__ Vector StagedVector(int warp, int own_row) const {
    const int row = warp % kWarpsPerChunk * kWarpRows + own_row;
    return chunk_slots_[warp / kWarpsPerChunk]
        .rows[Lane() / 8 * kChunkRows + row][Swizzle(row, Lane() % 8)];
  }

 private:
  static constexpr int kWarpsPerChunk = kChunkRows / kWarpRows;

  template <typename T>
  __device__ __forceinline__ void Write(Chunk& chunk, int top) const {
    const int row = top + Lane() % kWarpRows;
    // One stmatrix moves 16 columns.
#pragma unroll
    for (int move = 0; move < 4 * kStrips; ++move) {
      const float* s = sums + 8 * move;
      Vector& to =
          chunk.rows[move / 4 * kChunkRows + row][Swizzle(row, move % 4 * 2 + Lane() / 16)];
      cute::SM90_U32x4_STSM_N::copy(Pack<T>(s[0], s[1]), Pack<T>(s[2], s[3]), Pack<T>(s[4], s[5]),
                                    Pack<T>(s[6], s[7]), reinterpret_cast<cute::uint128_t&>(to));
    }
  }

  Chunk* const chunk_slots_;
};

}  // namespace te_jax::sm90
