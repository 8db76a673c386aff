#pragma once

#include <cstdint>

#include "cc/base/constant.h"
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
// Rows lie on wgmma's M axis here, where a thread needs two of their scales and not 32. The
// products leave no registers to hold chunks in, so all four have a slot, at a stage's cost.
template <typename T>
struct MathFp8 {
  static constexpr Divided kDivided = Divided::kRows;
  using Sums = Fp8Accumulators;
  static constexpr bool kScaled = true;
  static constexpr int kHeightStep = kBlockSize;  // A warpgroup's rows.
  static constexpr int kRowStep = kClusterSize * kHeightStep;
  static constexpr int kStages = 3;

  struct Shared : SharedMemory<kStages, /*kChunkSlots=*/4> {
    // With a slot to spare, a step's scales can set out before its stage is free.
    StepScales scale_slots[kStages + 1];

    __device__ StepScales& ScalesAt(uint32_t position) {
      return scale_slots[position % (kStages + 1)];
    }
  };

  ScaleLoader scales;

  template <typename P>
  __device__ __forceinline__ static void Run(const P& product, Shared& shared, int warp) {
    Cursor at{shared, Operand<Major::K>(shared.stage_slots->blocks)};
    Sums accumulators(shared.chunk_slots);
    uint32_t chunk_position = 0;
    int unsent_chunks = 0;
    // A tile is sent once the next has its first products under way.
    const auto send = [&]() TE_INLINE {
      accumulators.Send<T>(unsent_chunks, shared, warp, chunk_position);
      unsent_chunks = 0;
    };
    ForEachTile<MathFp8>(shared, [&](const Share& share) TE_INLINE {
      if (share.Blocks() > 0 && warp / 4 * kHeightStep < share.rows.size) {
        Mainloop(share.Blocks(), at, warp, accumulators, send);
      } else {
        send();
        if (share.Blocks() == 0) return;
        Idle(share.Blocks(), at);
      }
      if (product.epilogue.Finish(share, warp, accumulators)) unsent_chunks = Sums::Chunks(share);
    });
    send();
  }

 private:
  // A position in the ring of stages, with the parts that would take a division to find.
  struct Cursor {
    Shared& shared;
    Operand<Major::K> stage;
    uint32_t position = 0, slot = 0, lap = 0;

    __device__ void Advance() {
      const bool wraps = slot == kStages - 1;
      ++position;
      slot = wraps ? 0 : slot + 1;
      lap ^= wraps;
      constexpr int kBlocks = sizeof(Stage) / sizeof(Block);
      stage = stage.At(wraps ? (1 - kStages) * kBlocks : kBlocks, 0);
    }
    __device__ void WaitFull() const { Wait(shared.stages.full[slot], lap); }
    __device__ void Release() const { ReleaseInCluster(shared.stages.empty[slot]); }
  };

  // Keeps the ring moving.
  __device__ __forceinline__ static void Idle(int steps, Cursor& at) {
#pragma unroll 1
    do {
      at.WaitFull();
      cute::warpgroup_wait<0>();  // Keeps the lanes together.
      at.Release();
      at.Advance();
    } while (--steps);
  }

  // Multiplies one tile. A warpgroup adds up each strip's product while the next is on the tensor
  // cores. It cannot count on the other warpgroup to fill them meanwhile: their wgmma alternate, so
  // the two fall into step.
  //
  // Measure after any change: a dozen more instructions among the wgmma cost about 2%.
  template <typename Send>
  __device__ __forceinline__ static void Mainloop(int steps, Cursor& at, int warp,
                                                  Sums& accumulators, Send send_previous_tile) {
    constexpr int kLast = Sums::kStrips - 1;
    float products[2][Sums::kPerStrip];
    // Left undefined, these would take up their registers throughout the kernel.
    for (float& x : products[kLast % 2]) x = 0;
    float2 factors[Sums::kStrips] = {};
    const auto start = [&](int strip) TE_INLINE {
      const auto rows = at.stage.At(Sums::kStrips + uint32_t(warp) / 4, 0);
      cute::warpgroup_arrive();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        WgmmaFp8(rows.At(0, slice), at.stage.At(strip, slice), products[strip % 2], slice > 0);
      }
      cute::warpgroup_commit_batch();
    };
    const auto add = [&](int strip) TE_INLINE {
      accumulators.Add(strip, products[strip % 2], factors[strip]);
    };

    const uint32_t begin = at.position, end = begin + steps;
    cute::warpgroup_wait<0>();  // Without this, ptxas adds a wait to every step.
#pragma unroll 1
    do {
      at.WaitFull();
      start(0);
      // The step before left its last strip. The branch keeps ptxas from adding it sooner.
      if (at.position != begin) add(kLast);
      const ThreadScales scales = at.shared.ScalesAt(at.position).Of(warp);
      start(1);
      if (at.position == begin) {
        send_previous_tile();
        accumulators.Clear();
      }
#pragma unroll
      for (int strip = 0; strip <= kLast; ++strip) factors[strip] = scales.FactorsOf(strip);
#pragma unroll
      for (int strip = 0; strip < kLast; ++strip) {
        cute::warpgroup_wait<1>();
        add(strip);
        if (strip + 2 <= kLast) start(strip + 2);
      }
      const Cursor done = at;
      at.Advance();
      // ptxas would serialise every wgmma if one ran on across the end of the loop.
      cute::warpgroup_wait<0>();
      done.Release();
    } while (at.position != end);
    add(kLast);
  }
};

}  // namespace te_jax::sm90
