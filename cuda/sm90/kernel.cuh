#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "cuda/common/device.h"
#include "cuda/sm90/launch.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/policies.cuh"
#include "cuda/sm90/products.h"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/work_list.h"

// The persistent kernel behind every product on SM90. A block's warps are, in order: one that
// starts TMA loads, one that draws tiles, those that copy tokens or scales, those of the epilogue,
// and two warpgroups of math warps. pipeline.cuh has the rings that join them.
namespace te_jax::sm90 {

// For a product that cannot have the Sequels of sequels.cuh.
struct NoSequels {
  static constexpr int32_t steps = 0;
  __device__ static bool Load(const Share&, const Strips&, int, Block*, Barrier&) { return false; }
};

// A product is one choice of each policy in policies.cuh, and is the kernel's only parameter.
template <typename Math_, typename Schedule_, typename Rows_, typename Columns_, typename Epilogue_,
          typename Sequels_ = NoSequels>
struct Product {
  using Math = Math_;
  using Schedule = Schedule_;
  using Rows = Rows_;
  using Columns = Columns_;
  using Epilogue = Epilogue_;
  using Shared = typename Math::Shared;
  static constexpr Divided kDivided = Math::kDivided;
  static constexpr bool kGathers = Rows::kGathers || Columns::kGathers;

  // The warps that load with cp.async: tokens, or scales.
  static constexpr int kCopyWarps = kGathers ? 2 : Math::kScaled ? 1 : 0;
  static constexpr int kEpilogueWarps = kGathers ? 4 : 2 - kCopyWarps;
  static constexpr int kFirstEpilogueWarp = 2 + kCopyWarps;
  static constexpr int kFirstMathWarp = kFirstEpilogueWarp + kEpilogueWarps;
  static constexpr int kThreads = (kFirstMathWarp + kMathWarps) * kWarpSize;

  // Registers a thread. Without gathering, the epilogue is in the loaders' warpgroup.
  static constexpr int kLoaderRegisters = 56;
  static constexpr int kEpilogueRegisters = 72;
  static constexpr int kMathRegisters = kGathers ? 192 : 224;
  // ptxas fits each instruction into the registers that a thread is launched with.
  static constexpr int kMaxWgmmaN = kGathers ? 128 : 256;

  Rows rows;
  Columns columns;
  Epilogue epilogue;
  Math math;
  Schedule schedule;
  Strips strips;
  WorkList* work;
  Sequels_ sequels;
};

template <typename P>
__device__ __forceinline__ void RunTmaLoader(const P& product, typename P::Shared& shared) {
  // The next tile is drawn late, which balances the load, but in time to hide the drawing.
  constexpr int kStepsToDraw = 6;
  const bool elected = cute::elect_one_sync();
  uint32_t position = 0;
  ForEachTile<typename P::Math>(shared, [&](const Share& share) {
    int bytes = 0;
    if constexpr (!P::Columns::kGathers)
      bytes += P::Columns::template Bytes<P::kDivided>(share, product.strips);
    if constexpr (!P::Rows::kGathers) bytes += P::Rows::Bytes(share);

    const int steps = share.Blocks();
    if (elected && steps < kStepsToDraw) shared.tile_wanted.arrive();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++position) {
      if (elected && steps - step == kStepsToDraw) shared.tile_wanted.arrive();
      shared.stages.WaitEmpty(position);
      // A lane that fell two laps behind the elected one would wait for ever.
      __syncwarp();
      Barrier& full = shared.stages.Full(position);
      Block* blocks = shared.StageAt(position).blocks;
      if (elected && !product.sequels.Load(share, product.strips, step, blocks, full)) {
        full.arrive_and_expect_tx(bytes);
        if constexpr (!P::Columns::kGathers) {
          product.columns.template Load<P::kDivided>(share, product.strips, step, blocks, full);
        }
        if constexpr (!P::Rows::kGathers) {
          product.rows.Load(share, step, blocks + Geometry<P::kDivided>::kStrips, full);
        }
      }
    }
  });
}

template <typename P>
__device__ __forceinline__ void RunGatherLoader(const P& product, typename P::Shared& shared,
                                                int warp) {
  using G = Geometry<P::kDivided>;
  uint32_t position = 0;
  const auto fill = [&](auto copy) {
    shared.stages.WaitEmpty(position);
    copy(shared.StageAt(position).blocks + (P::Rows::kGathers ? G::kStrips : 0));
    ArriveAfterCopies(shared.stages.Full(position++));
  };
  ForEachTile<typename P::Math>(shared, [&](const Share& share) {
    if (share.Blocks() == 0) return;
    if constexpr (P::Rows::kGathers) {
      product.rows.Gather(share, share.rows.begin, warp, fill);
#pragma unroll 1
      for (int step = 0; step < product.sequels.steps; ++step) fill([](Block*) {});
    } else {
      product.columns.Gather(share, product.strips.Begin(share.tile.column, G::FirstStrip(share)),
                             warp, fill);
    }
  });
}

// The warp that starts TMA loads has no time for this: a step of FP8 is over too soon.
template <typename P>
__device__ __forceinline__ void RunScaleLoader(const P& product, typename P::Shared& shared) {
  uint32_t position = 0;
  ForEachTile<typename P::Math>(shared, [&](const Share& share) {
#pragma unroll 1
    for (int step = 0; step < share.Blocks(); ++step, ++position) {
      product.math.scales.Load(share, step, shared.ScalesAt(position));
      shared.stages.WaitEmpty(position);
      ArriveAfterCopies(shared.stages.Full(position));
    }
  });
}

template <typename P>
__device__ __forceinline__ void RunEpilogue(const P& product, typename P::Shared& shared,
                                            int warp) {
  ChunkReceiver<typename P::Math> receiver(shared);
  ForEachTile<typename P::Math>(shared, [&](const Share& share) {
    product.epilogue.template Drain<P::kEpilogueWarps>(share, warp, receiver);
  });
}

template <typename P>
__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(P::kThreads, 1)
    ProductKernel(const __grid_constant__ P product) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename P::Shared*>(memory);
  const int warp = Uniform(threadIdx.x / kWarpSize);

  if (threadIdx.x == 0) {
    shared.stages.Init(1 + P::kCopyWarps * kWarpSize, kClusterSize * kMathWarps);
    shared.chunks.Init(kMathWarps, P::kEpilogueWarps);
    shared.tiles.Init(1, kClusterSize * (1 + P::kCopyWarps + P::kEpilogueWarps + kMathWarps));
    shared.tile_wanted.init(1);
    cutlass::arch::fence_barrier_init();
    if constexpr (!P::Rows::kGathers) product.rows.Prefetch();
    if constexpr (!P::Columns::kGathers) product.columns.Prefetch();
  }
  cute::cluster_sync();
  cudaGridDependencySynchronize();

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<P::kLoaderRegisters>();
    if (warp == 0) {
      RunTmaLoader(product, shared);
      // Not sooner: the next kernel's waiting blocks would fill the SMs that the margin leaves.
      cudaTriggerProgrammaticLaunchCompletion();
    } else if (warp == 1) {
      if (cute::block_rank_in_cluster() == 0) RunScheduler(product.schedule, product.work, shared);
    } else if constexpr (P::kGathers) {
      RunGatherLoader(product, shared, warp - 2);
    } else if (warp < P::kFirstEpilogueWarp) {
      if constexpr (P::Math::kScaled) RunScaleLoader(product, shared);
    } else {
      RunEpilogue(product, shared, warp - P::kFirstEpilogueWarp);
    }
  } else if (warp >= P::kFirstMathWarp) {
    cutlass::arch::warpgroup_reg_alloc<P::kMathRegisters>();
    product.math.Run(product, shared, warp - P::kFirstMathWarp);
  } else if constexpr (P::kGathers) {
    cutlass::arch::warpgroup_reg_dealloc<P::kEpilogueRegisters>();
    RunEpilogue(product, shared, warp - P::kFirstEpilogueWarp);
  }
  // Neither block may leave while the other can still signal its barriers.
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

template <typename P>
Status LaunchProduct(const P& product, const Launcher& launcher) {
  static_assert(KeepsContracts<P>());
  constexpr int kSharedBytes = sizeof(typename P::Shared);
  DeviceInfo device;
  TE_RETURN_IF_ERROR(CurrentDevice(&device));
  // The limit belongs to a device, and raising it at every call would add to the host's time.
  static thread_local int raised_for = -1;
  if (raised_for != device.ordinal) {
    TE_RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(
        ProductKernel<P>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    raised_for = device.ordinal;
  }
  const int clusters = Max(1, (device.sm_count - Max(0, launcher.sm_margin)) / kClusterSize);
  return LaunchEarly(ProductKernel<P>, clusters * kClusterSize, P::kThreads, kSharedBytes,
                     launcher.stream, product);
}

}  // namespace te_jax::sm90
