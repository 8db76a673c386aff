#pragma once

#include <cstdint>

#include "cuda/sm90/constant.cuh"
#include "cuda/sm90/fp8_accumulators.cuh"
#include "cuda/sm90/fp8_scales.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace te_jax::sm90 {

// The math warps for block-scaled e4m3, with a result of type T. The loaders see each pair of
// elements as one of 16 bits, so a stage is exactly one block of the reduction. The tensor cores
// sum FP8 imprecisely; each block's product is therefore scaled and added in fp32.
//
// Rows lie on wgmma's M axis here, where a thread needs few of their scales. The products leave no
// registers to hold chunks in, so all four have a slot, at a stage's cost.
template <typename T, Split kSplit_>
struct MathFp8 {
  static constexpr Split kSplit = kSplit_;
  using P = Patches<kSplit>;
  using A = Fp8Accumulators<kSplit>;
  static constexpr bool kScaled = true;
  static constexpr int kHeightStep = kBlockSize;
  static constexpr int kRowStep = kHeightStep * kTileSize / P::kMaxHeight;
  static constexpr int kStages = 3;

  struct Shared : SharedMemory<kStages, /*kChunkSlots=*/4> {
    // With a slot to spare, a step's scales can set out before its stage is free.
    StepScales<kSplit> scale_slots[kStages + 1];

    __device__ auto& ScalesAt(uint32_t position) { return scale_slots[position % (kStages + 1)]; }
  };

  ScaleLoader<kSplit> scales;

  template <typename Product>
  __device__ __forceinline__ static void Run(const Product& product, Shared& shared, int warp) {
    uint32_t position = 0, chunk_position = 0;
    ForEachTile<MathFp8>(shared, [&](const Share& share) TE_INLINE {
      if (share.Blocks() == 0) return;
      A accumulators{};
      const int first_strip = P::FirstStrip(share) + P::Strip(warp, 0);
      const bool has_work = product.strips.Exists(share.tile.column, first_strip) &&
                            P::RowBlock(warp, 0) * kBlockSize < share.rows.size;
      if (!has_work) {
        Idle(share.Blocks(), shared, position);
      } else {
        WithConstant<P::kDown ? 1 : P::kCount, P::kCount>(
            CeilDiv(share.rows.size, kBlockSize), [&](auto patches) TE_INLINE {
              Mainloop<patches.value>(share.Blocks(), shared, warp, position, accumulators);
            });
      }
      if (product.epilogue.Finish(share, warp, accumulators)) {
        accumulators.template Send<T>(P::Chunks(share), shared, warp, chunk_position);
      }
    });
  }

 private:
  // Keeps the ring moving.
  __device__ __forceinline__ static void Idle(int steps, Shared& shared, uint32_t& position) {
    const uint32_t end = position + steps;
#pragma unroll 1
    do {
      shared.stages.WaitFull(position);
      cute::warpgroup_wait<0>();  // Keeps the lanes together.
      shared.ReleaseStage(position);
    } while (++position != end);
  }

  // Multiplies one tile. A warpgroup adds up each patch while its next is on the tensor cores. It
  // cannot count on the other warpgroup to fill them meanwhile: their wgmma alternate, so the two
  // fall into step.
  template <int kPatches>
  __device__ __forceinline__ static void Mainloop(int steps, Shared& shared, int warp,
                                                  uint32_t& position, A& accumulators) {
    // A step's last patch is still to be added when the next step's first starts.
    constexpr int kLast = kPatches - 1, kBuffers = kPatches == 3 ? 3 : 2;
    float products[kBuffers][A::kPerPatch] = {};

    float2 factors[kPatches] = {};
    Operand<Major::K> stage(shared.StageAt(position).blocks);

    const auto start = [&](int patch) TE_INLINE {
      if (patch > kLast) return;
      cute::warpgroup_arrive();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        WgmmaFp8(stage.At(P::kStrips + P::RowBlock(warp, patch), slice),
                 stage.At(P::Strip(warp, patch), slice), products[patch % kBuffers], slice > 0);
      }
      cute::warpgroup_commit_batch();
    };
    const auto add = [&](int patch) TE_INLINE {
      accumulators.Add(patch, products[patch % kBuffers], factors[patch]);
    };

    const uint32_t begin = position, end = position + steps;
    cute::warpgroup_wait<0>();  // Without this, ptxas adds a wait to every step.
#pragma unroll 1
    do {
      shared.stages.WaitFull(position);
      start(0);

      // The branch also keeps ptxas from moving the additions ahead of the wgmma.
      if (kLast > 0 && position != begin) add(kLast);
      start(1);
#pragma unroll
      for (int patch = 0; patch < kPatches; ++patch) {
        factors[patch] = shared.ScalesAt(position).Factors(warp, patch);
      }
#pragma unroll
      for (int patch = 0; patch < kLast; ++patch) {
        cute::warpgroup_wait<1>();
        add(patch);
        start(patch + 2);
      }
      stage = Operand<Major::K>(shared.StageAt(position + 1).blocks);
      cute::warpgroup_wait<0>();  // ptxas lets no wgmma that is added up run across the loop's end.
      shared.ReleaseStage(position);
      if (kLast == 0) add(0);
    } while (++position != end);
    if (kLast > 0) add(kLast);
  }
};

}  // namespace te_jax::sm90
