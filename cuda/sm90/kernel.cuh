#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "cuda/common/device.h"
#include "cuda/sm90/accumulators.cuh"
#include "cuda/sm90/constant.cuh"
#include "cuda/sm90/launch.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/plan.h"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/wgmma.cuh"

// The persistent kernel behind every product on SM90. pipeline.cuh has its warps' roles.
//
// It computes the transpose of the result. That puts the ragged axis on wgmma's N, which takes any
// multiple of 8, so a group wastes at most 15 rows where tiles of 128 would waste up to 127.
namespace te_jax::sm90 {

// A product is one choice of each policy, and is the kernel's only parameter.
template <typename T_, typename Schedule_, typename Rows_, typename Columns_, typename Epilogue_>
struct Product {
  using T = T_;
  using Schedule = Schedule_;
  using Rows = Rows_;
  using Columns = Columns_;
  using Epilogue = Epilogue_;
  static constexpr Split kSplit = Rows::kGathers ? Split::kRows : Split::kColumns;
  static constexpr bool kGathers = Rows::kGathers || Columns::kGathers;
  using Warps = Roles<kGathers>;

  Rows rows;
  Columns columns;
  Epilogue epilogue;
  Schedule schedule;
  Strips strips;
  Plan* plan;
};

template <typename P>
__device__ __forceinline__ void RunTmaLoader(const P& product, Shared& shared) {
  // The next tile is drawn late, which balances the load, but in time to hide the drawing.
  constexpr int kStepsToDraw = 6;
  const bool elected = cute::elect_one_sync();
  uint32_t position = 0;
  ForEachTile<P::kSplit>(shared, [&](const Share& share) {
    if (!elected) return;
    int bytes = 0;
    if constexpr (!P::Columns::kGathers) bytes += P::Columns::template Bytes<P::kSplit>(share);
    if constexpr (!P::Rows::kGathers) bytes += P::Rows::Bytes(share);

    const int steps = share.Blocks();
    if (steps < kStepsToDraw) shared.tile_wanted.arrive();
    for (int step = 0; step < steps; ++step, ++position) {
      if (steps - step == kStepsToDraw) shared.tile_wanted.arrive();
      shared.stages.WaitEmpty(position);
      Barrier& full = shared.stages.Full(position);
      Block* blocks = shared.StageAt(position).blocks;
      full.arrive_and_expect_tx(bytes);
      if constexpr (!P::Columns::kGathers) {
        product.columns.template Load<P::kSplit>(share, product.strips, step, blocks, full);
      }
      if constexpr (!P::Rows::kGathers) {
        product.rows.Load(share, step, blocks + Geometry<P::kSplit>::kStrips, full);
      }
    }
  });
}

template <typename P>
__device__ __forceinline__ void RunGatherLoader(const P& product, Shared& shared, int warp) {
  using G = Geometry<P::kSplit>;
  uint32_t position = 0;
  const auto fill = [&](auto copy) {
    shared.stages.WaitEmpty(position);
    copy(shared.StageAt(position).blocks + (P::Rows::kGathers ? G::kStrips : 0));
    cutlass::arch::cpasync_barrier_arrive_noinc(
        reinterpret_cast<uint64_t*>(&shared.stages.Full(position++)));
  };
  ForEachTile<P::kSplit>(shared, [&](const Share& share) {
    if (share.Blocks() == 0) return;
    if constexpr (P::Rows::kGathers) {
      product.rows.Gather(share, share.rows.begin, warp, fill);
    } else {
      product.columns.Gather(share, product.strips.Begin(share.tile.column, G::FirstStrip(share)),
                             warp, fill);
    }
  });
}

// Multiplies one tile. With kHeight = 0 it only keeps the ring moving.
template <typename P, int kHeight>
__device__ __forceinline__ void Mainloop(const Share& share, Shared& shared, int warp,
                                         uint32_t& position, Accumulators<P::kSplit>& accumulators,
                                         ChunkSender<typename P::T, P::kSplit>& sender) {
  using G = Geometry<P::kSplit>;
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
            Wgmma<typename P::T, kHeight, P::Warps::kMaxWgmmaN>(
                columns.At(own, slice), rows.At(0, slice),
                accumulators.sums + own * accumulators.kPerStrip, add);
          }
        }
        cute::warpgroup_commit_batch();
      });
      zero_slices = 0;
    }
    sender.Poll();
    // The other warpgroup keeps the tensor cores busy, so waiting at once costs nothing and frees
    // the stage sooner. Both blocks' loaders write into it, so both must hear.
    cute::warpgroup_wait<0>();
    shared.stages.Empty(position).arrive(/*cta_id=*/Lane(), Lane() < kClusterSize);
  } while (++position != end);
}

template <typename P>
__device__ __forceinline__ void RunMath(const P& product, Shared& shared, int warp) {
  using G = Geometry<P::kSplit>;
  Accumulators<P::kSplit> accumulators;
  ChunkSender<typename P::T, P::kSplit> sender(shared, warp);
  uint32_t position = 0;
  ForEachTile<P::kSplit>(shared, [&](const Share& share) TE_INLINE {
    if (share.Blocks() == 0) return sender.Flush();
    const int first_strip = G::FirstStrip(share) + accumulators.Strip(warp, 0);
    const bool has_columns =
        product.strips.Begin(share.tile.column, first_strip) < product.strips.columns;
    // Each height has a mainloop of its own. A weight gradient's are whole but for the last.
    constexpr int kStep = G::kHeightStep * (P::Schedule::kRaggedReduction ? 4 : 1);
    WithConstant<0, G::kMaxHeight / kStep>(
        has_columns ? CeilDiv(share.height, kStep) : 0, [&](auto steps) TE_INLINE {
          Mainloop<P, steps.value * kStep>(share, shared, warp, position, accumulators, sender);
        });
#pragma unroll
    for (float& sum : accumulators.sums) cute::warpgroup_fence_operand(sum);
    sender.Flush();
    if (product.epilogue.Finish(share, warp, accumulators)) {
      sender.Send(accumulators, G::Chunks(share));
    }
  });
  sender.Flush();
}

template <typename P>
__device__ __forceinline__ void RunEpilogue(const P& product, Shared& shared, int warp) {
  ChunkReceiver<P::kSplit> receiver(shared);
  ForEachTile<P::kSplit>(shared, [&](const Share& share) {
    product.epilogue.template Drain<P::Warps::kEpilogueWarps>(share, warp, receiver);
  });
}

template <typename P>
__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(P::Warps::kThreads, 1)
    ProductKernel(const __grid_constant__ P product) {
  using R = typename P::Warps;
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = Uniform(threadIdx.x / kWarpSize);

  if (threadIdx.x == 0) {
    shared.stages.Init(1 + R::kGatherWarps * kWarpSize, kClusterSize * R::kMathWarps);
    shared.chunks.Init(R::kMathWarps, R::kEpilogueWarps);
    shared.tiles.Init(1, kClusterSize * (1 + R::kGatherWarps + R::kEpilogueWarps + R::kMathWarps));
    shared.tile_wanted.init(1);
    cutlass::arch::fence_barrier_init();
    if constexpr (!P::Rows::kGathers) cute::prefetch_tma_descriptor(&product.rows.map);
    if constexpr (!P::Columns::kGathers) cute::prefetch_tma_descriptor(&product.columns.map);
  }
  cute::cluster_sync();
  cudaGridDependencySynchronize();

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<R::kLoaderRegisters>();
    if (warp == 0) {
      RunTmaLoader(product, shared);
      // Not sooner: the next kernel's waiting blocks would fill the SMs that the margin leaves.
      cudaTriggerProgrammaticLaunchCompletion();
    } else if (warp == 1) {
      if (cute::block_rank_in_cluster() == 0) RunScheduler(product.schedule, product.plan, shared);
    } else if constexpr (P::kGathers) {
      RunGatherLoader(product, shared, warp - 2);
    } else {
      RunEpilogue(product, shared, warp - R::kFirstEpilogueWarp);
    }
  } else if (warp >= R::kFirstMathWarp) {
    cutlass::arch::warpgroup_reg_alloc<R::kMathRegisters>();
    RunMath(product, shared, warp - R::kFirstMathWarp);
  } else if constexpr (P::kGathers) {
    cutlass::arch::warpgroup_reg_dealloc<R::kEpilogueRegisters>();
    RunEpilogue(product, shared, warp - R::kFirstEpilogueWarp);
  }
  // Neither block may leave while the other can still signal its barriers.
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

template <typename P>
Status LaunchProduct(const P& product, int sm_margin, cudaStream_t stream) {
  DeviceInfo device;
  TE_RETURN_IF_ERROR(CurrentDevice(&device));
  TE_RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(
      ProductKernel<P>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  const int clusters = Max(1, (device.sm_count - Max(0, sm_margin)) / kClusterSize);
  return LaunchEarly(ProductKernel<P>, clusters * kClusterSize, P::Warps::kThreads, sizeof(Shared),
                     stream, product);
}

}  // namespace te_jax::sm90
