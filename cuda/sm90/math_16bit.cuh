#pragma once

#include <cstdint>

#include "cc/base/constant.h"
#include "cuda/sm90/accumulators.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace te_jax::sm90 {

// The math warps for bf16 and fp16. They compute the transpose of the result. That puts the ragged
// axis on wgmma's N, which takes any multiple of 8, so a group wastes at most 15 rows where tiles
// of 128 would waste up to 127. The result reaches the epilogue as Out.
template <typename T, Divided kDivided_, typename Out = T>
struct Math16Bit {
  static constexpr Divided kDivided = kDivided_;
  using G = Geometry<kDivided>;
  using Sums = Accumulators<kDivided>;
  using Sender = ChunkSender<Out, kDivided>;
  using Shared = typename Sender::Shared;
  static constexpr bool kScaled = false;
  static constexpr int kRowStep = 16;
  static constexpr int kHeightStep = kRowStep * G::kMaxHeight / kTileSize;

  template <typename P>
  __device__ __forceinline__ static void Run(const P& product, Shared& shared, int warp) {
    Accumulators<kDivided> accumulators;
    Sender sender(shared, warp);
    uint32_t position = 0;
    ForEachTile<Math16Bit>(shared, [&](const Share& share) TE_INLINE {
      if (share.Blocks() == 0) return sender.Flush();
      const int first_strip = G::FirstStrip(share) + accumulators.Strip(warp, 0);
      const bool has_columns = product.strips.Exists(share.tile.column, first_strip);
      // Each height has a mainloop of its own. A weight gradient's tiles are full but for the last.
      constexpr int kStep = kHeightStep * (P::Schedule::kRaggedReduction ? 4 : 1);
      WithConstant<0, G::kMaxHeight / kStep>(
          has_columns ? CeilDiv(share.height, kStep) : 0, [&](auto steps) TE_INLINE {
            Mainloop<P, steps.value * kStep>(share, shared, warp, position, accumulators, sender);
          });
      FenceRegisters(accumulators.sums);
      sender.Flush();
      if (product.epilogue.Finish(share, warp, accumulators)) sender.Send(accumulators, share);
    });
    sender.Flush();
  }

 private:
  // Multiplies one tile. With kHeight = 0 it only keeps the ring moving.
  template <typename P, int kHeight>
  __device__ __forceinline__ static void Mainloop(const Share& share, Shared& shared, int warp,
                                                  uint32_t& position,
                                                  Accumulators<kDivided>& accumulators,
                                                  Sender& sender) {
    constexpr int kMaxZeroSlices = P::Schedule::kRaggedReduction ? kSlices - 1 : 0;
    int zero_slices = share.LeadingZeros() / kSliceSize;
    bool add = false;
    const uint32_t end = position + share.Blocks();
#pragma unroll 1
    do {
      shared.stages.WaitFull(position);
      if constexpr (kHeight > 0) {
        const Block* blocks = shared.StageAt(position).blocks;
        const Operand<P::Columns::kMajor> columns(blocks + accumulators.Strip(warp, 0));
        const Operand<P::Rows::kMajor> rows(blocks + G::kStrips);
        // ptxas serialises wgmma across branches, so each way through is a whole batch.
        WithConstant<0, kMaxZeroSlices>(zero_slices, [&](auto first) TE_INLINE {
          cute::warpgroup_arrive();
#pragma unroll
          for (int slice = first.value; slice < kSlices; ++slice, add = true) {
#pragma unroll
            for (int own = 0; own < G::kStripsPerWarpgroup; ++own) {
              Wgmma<T, kHeight, P::kMaxWgmmaN>(columns.At(own, slice), rows.At(0, slice),
                                               accumulators.sums + own * accumulators.kPerStrip,
                                               add);
            }
          }
          cute::warpgroup_commit_batch();
        });
        zero_slices = 0;
      }
      sender.Poll();
      // The other warpgroup keeps the tensor cores busy, so waiting at once costs nothing and
      // frees the stage sooner.
      cute::warpgroup_wait<0>();
      shared.ReleaseStage(position);
    } while (++position != end);
  }
};

}  // namespace te_jax::sm90
