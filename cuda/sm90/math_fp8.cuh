#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cstdint>
#include <cute/arch/copy_sm90.hpp>

#include "cc/base/fp8.h"
#include "cuda/sm90/constant.cuh"
#include "cuda/sm90/elements.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace te_jax::sm90 {

// A math thread's part of an FP8 tile. Its warpgroup has 128 columns, and takes the rows in two
// passes of 64. Of each pass the thread has two rows, 8 apart, and of every 8 columns two.
struct Fp8Accumulators {
  static constexpr int kPassRows = 64;
  static constexpr int kPerPass = 64;

  float sums[2 * kPerPass];

  // As in Accumulators.
  template <typename Visit>
  __device__ __forceinline__ void ForEachColumn(const Share&, int warp, Visit visit) {
#pragma unroll
    for (int i = 0; i < kPerPass / 2; ++i) {
      visit(sums + i / 2 * 4 + i % 2, warp / 4 * kFp8Block + i / 2 * 8 + Lane() % 4 * 2 + i % 2);
    }
  }
  static constexpr int kPerColumn = 4;
  __device__ static constexpr int Index(int i) { return i / 2 * kPerPass + i % 2 * 2; }
  __device__ static int Row(int warp, int i) {
    return i / 2 * kPassRows + i % 2 * 8 + warp % 4 * 16 + Lane() / 4;
  }
};

// The math warps for block-scaled e4m3, with a result of type T. The loaders see each pair of
// elements as one of 16 bits, so a stage is exactly one block of the reduction. The tensor cores
// sum FP8 imprecisely; each block's product is therefore scaled and added in fp32.
//
// Rows lie on wgmma's M axis here, where a thread needs two of their scales and not 32. The second
// accumulator leaves no registers to hold chunks in, so all four have a slot, at a stage's cost.
template <typename T>
struct MathFp8 {
  static constexpr Split kSplit = Split::kRows;
  using G = Geometry<kSplit>;
  using A = Fp8Accumulators;
  static constexpr bool kScaled = true;
  static constexpr int kHeightStep = A::kPassRows;
  static constexpr int kRowStep = kClusterSize * kHeightStep;
  static constexpr int kStages = 3;

  struct Scales {
    float rows[G::kMaxHeight];
    float columns[2];  // One for each warpgroup.
  };
  struct Shared : SharedMemory<kStages, /*kChunkSlots=*/4> {
    Scales scale_slots[kStages];

    __device__ Scales& ScalesAt(uint32_t position) { return scale_slots[stages.Index(position)]; }
  };

  Fp8Scales scales;
  int32_t rows;
  int32_t column_blocks;  // Of a group's weights.
  // Warpgroup w of the tile in column c has block c * tile_stride + w * half_stride.
  int32_t tile_stride;
  int32_t half_stride;

  // Called by a whole warp. A group's first row is not aligned as TMA would need.
  __device__ __forceinline__ void LoadScales(const Share& share, int step, Shared& shared,
                                             uint32_t position) const {
    const auto copy = [](float* to, const float* from, bool wanted) {
      cutlass::arch::cp_async<sizeof(float), cutlass::arch::CacheOperation::Always>(to, from,
                                                                                    wanted);
    };
    Scales& to = shared.ScalesAt(position);
    const float* row_scales = scales.rows + int64_t{step} * rows + share.rows.begin + Lane();
#pragma unroll
    for (int row = 0; row < G::kMaxHeight; row += kWarpSize) {
      copy(to.rows + Lane() + row, row_scales + row, row + Lane() < share.rows.size);
    }
    const int block = share.tile.column * tile_stride + Lane() * half_stride;
    copy(to.columns + Lane(),
         scales.weights + (int64_t{share.tile.group} * column_blocks + block) * share.Blocks() +
             step,
         Lane() < 2 && block < column_blocks);
  }

  template <typename P>
  __device__ __forceinline__ static void Run(const P& product, Shared& shared, int warp) {
    uint32_t position = 0, chunk_position = 0;

    ForEachTile<MathFp8>(shared, [&](const Share& share) TE_INLINE {
      if (share.Blocks() == 0) return;
      A accumulators{};
      const bool has_columns = product.strips.Exists(share.tile.column, warp / 4 * 2);
      WithConstant<0, 2>(has_columns ? CeilDiv(share.rows.size, A::kPassRows) : 0,
                         [&](auto passes) TE_INLINE {
                           Mainloop<passes.value>(share, shared, warp, position, accumulators);
                         });
      if (product.epilogue.Finish(share, warp, accumulators)) {
        Send(accumulators, G::Chunks(share), shared, warp, chunk_position);
      }
    });
  }

 private:
  struct Step {
    Operand<Major::K> rows;
    Operand<Major::K> columns;
    float factors[A::kPerColumn];
  };

  __device__ __forceinline__ static Step StepAt(Shared& shared, uint32_t position, int warp) {
    const Block* blocks = shared.StageAt(position).blocks;
    const Scales& scales = shared.ScalesAt(position);
    Step step{Operand<Major::K>(blocks + G::kStrips), Operand<Major::K>(blocks + warp / 4 * 2)};
#pragma unroll
    for (int i = 0; i < A::kPerColumn; ++i) {
      step.factors[i] = scales.rows[A::Row(warp, i)] * scales.columns[warp / 4];
    }
    return step;
  }

  // While one warpgroup scales and adds, the other has the tensor cores, and only for as long as
  // its own pass takes. So all else is done while the warpgroup's own wgmma run.
  template <int kPasses>
  __device__ __forceinline__ static void Mainloop(const Share& share, Shared& shared, int warp,
                                                  uint32_t& position, A& accumulators) {
    const uint32_t end = position + share.Blocks();
    if constexpr (kPasses == 0) {
      do {
        shared.stages.WaitFull(position);
        cute::warpgroup_wait<0>();  // Keeps the lanes together.
        shared.ReleaseStage(position);
      } while (++position != end);
    } else {
      shared.stages.WaitFull(position);
      Step step = StepAt(shared, position, warp);
      const auto await_next = [&]() TE_INLINE {
        // After the last step, looking at the same stage again spares a branch among the wgmma.
        const uint32_t following = Min(position + 1, end - 1);
        shared.stages.WaitFull(following);
        return StepAt(shared, following, warp);
      };
#pragma unroll 1
      do {
        Step next = step;
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          float block_sums[A::kPerPass];
          cute::warpgroup_arrive();
#pragma unroll
          for (int slice = 0; slice < kSlices; ++slice) {
            WgmmaFp8(step.rows.At(pass, slice), step.columns.At(0, slice), block_sums, slice > 0);
          }
          cute::warpgroup_commit_batch();
          if (pass == 1) next = await_next();
          cute::warpgroup_wait<0>();
          FenceRegisters(block_sums);
          if (pass == kPasses - 1) shared.ReleaseStage(position);
          float* sums = accumulators.sums + pass * A::kPerPass;
#pragma unroll
          for (int i = 0; i < A::kPerPass; ++i) {
            sums[i] += step.factors[2 * pass + i / 2 % 2] * block_sums[i];
          }
        }
        // A short tile waits for memory, so it frees its stage before it asks for the next.
        if (kPasses == 1 && position + 1 != end) next = await_next();
        step = next;
      } while (++position != end);
    }
  }

  // Half of a warpgroup has a chunk's rows, but every warp signs it off, to stay in step.
  __device__ __forceinline__ static void Send(const A& from, int chunks, Shared& shared, int warp,
                                              uint32_t& position) {
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      if (chunk >= chunks) return;
      shared.chunks.WaitEmpty(position);
      if (warp % 4 / 2 == chunk % 2) {
        const int row = warp % 2 * 16 + Lane() % 16;
#pragma unroll
        for (int move = 0; move < 8; ++move) {
          const float* s = from.sums + chunk / 2 * A::kPerPass + 8 * move;
          const int strip = warp / 4 * 2 + move / 4, vector = move % 4 * 2 + Lane() / 16;
          Vector& to =
              shared.ChunkAt(position).rows[strip * G::kChunkRows + row][Swizzle(row, vector)];
          cute::SM90_U32x4_STSM_N::copy(Pack<T>(s[0], s[1]), Pack<T>(s[2], s[3]),
                                        Pack<T>(s[4], s[5]), Pack<T>(s[6], s[7]),
                                        reinterpret_cast<cute::uint128_t&>(to));
        }
      }
      ArriveForWarp(shared.chunks.Full(position++));
    }
  }
};

}  // namespace te_jax::sm90
