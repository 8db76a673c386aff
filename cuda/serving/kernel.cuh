#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "cc/base/constant.h"
#include "cuda/serving/epilogue.cuh"
#include "cuda/serving/helpers.cuh"
#include "cuda/serving/instructions.cuh"
#include "cuda/serving/product.h"
#include "cuda/serving/ring.cuh"
#include "cuda/serving/update.cuh"

// The streaming kernel. A block's warps are its math warpgroups, one warp that loads weights by
// TMA, and those that copy rows. Weights lie on wgmma's M axis, where they may come from registers,
// and rows on N. A row's terms are added in an order that depends on nothing else, unless the
// block has helpers.
//
// With high or tall tiles a block is persistent. With the others it does one piece of work, and
// several share an SM. A `Weights` policy reads one format, and provides:
//
//   Element, S                   the rows' type, and the Shape
//   kDepth, kMostBlocks          how much of the reduction a stage has; the blocks on one SM
//   kIsTransposed, kTakesUpdate  whether it transposes the matrices, and has UpdateSteps
//   kHasHelpers                  whether it may have those of helpers.cuh, in its Spare
//   kHeightStep                  it multiplies a multiple of this many rows
//   Stage, Spare                 with `rows[kDepth / 64]`; any other shared memory
//   Load(p, work, step, ...)     starts a stage's loads, and arrives at its barrier
//   Multiply<kHeight>(...)       adds a work's products to the sums, and releases its stages
//   Offset(warp, strip)          where a warp's 16 columns lie among its warpgroup's 128
namespace te_jax::serving {

// The stages follow it.
template <typename Weights>
struct alignas(1024) Header {
  Staging<Weights::S::kRows> staging[Weights::S::kWarpgroups];
  typename Weights::Spare spare;
  RingBarriers barriers;
};

// Calls `function(work, steps)` for each piece of the block's work.
template <typename Weights, typename Function>
__device__ __forceinline__ void ForEachWork(const Product& p, Function function) {
  const auto read = [&](uint32_t index) {
    const uint32_t tile = index / uint32_t(p.column_tiles);
    return tile < p.tiles.capacity ? __ldcg(reinterpret_cast<const int4*>(p.tiles.list + tile))
                                   : int4{};
  };
  int4 next = read(blockIdx.x);
#pragma unroll 1
  for (uint32_t index = blockIdx.x;; index += gridDim.x) {
    const Work work{int32_t(index / uint32_t(p.column_tiles)),
                    int32_t(index % uint32_t(p.column_tiles)), Uniform(next.x), Uniform(next.y),
                    Uniform(next.z)};
    if (work.rows == 0) return;
    if constexpr (Weights::S::kIsPersistent) next = read(index + gridDim.x);
    function(work, work.group == RowTile::kNoGroup ? 0 : CeilDiv(p.depth, Weights::kDepth));
    if constexpr (!Weights::S::kIsPersistent) return;
  }
}

template <typename Weights, typename Ring>
__device__ __forceinline__ void LoadWeights(const Product& p, Ring ring, Header<Weights>& header) {
  const bool elected = cute::elect_one_sync();
  ForEachWork<Weights>(p, [&](const Work& work, int steps) TE_INLINE {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.Advance()) {
      auto& stage = ring.WaitEmpty();
      // A lane that fell two laps behind the elected one would wait for ever.
      __syncwarp();
      if (elected) Weights::Load(p, work, step, stage, header.spare, ring);
      if (!Weights::S::kIsPersistent && step + p.stages >= steps) {
        cudaTriggerProgrammaticLaunchCompletion();
      }
    }
    if constexpr (Weights::kTakesUpdate) {
#pragma unroll 1
      for (int step = 0; steps > 0 && step < p.update_steps; ++step, ring.Advance()) {
        auto& stage = ring.WaitEmpty();
        __syncwarp();
        if (elected) UpdateSteps<Weights>::Load(p, work, step, stage, ring);
      }
    }
  });
  cudaTriggerProgrammaticLaunchCompletion();
  for (int stage = 0; stage < p.stages; ++stage, ring.Advance()) ring.WaitEmpty();
}

__device__ __forceinline__ void AwaitRows(const Product& p, const Work& work) {
  SpinUntil([&] {
    int32_t done;
    asm volatile("ld.acquire.gpu.s32 %0, [%1];"
                 : "=r"(done)
                 : "l"(&p.tiles.list[work.tile].done)
                 : "memory");
    if (done < p.awaited) __nanosleep(40);
    return done >= p.awaited;
  });
}

// Eight lanes copy 128 bytes of a row. Rows past the tile's last keep whatever they held, which
// reaches only sums that are never stored.
template <typename Weights, typename Ring>
__device__ __forceinline__ void LoadRows(const Product& p, Ring ring, int warp) {
  using S = typename Weights::S;
  constexpr int kApart = 4 * S::kRowWarps, kPasses = S::kRows / kApart;
  const int own_row = 4 * warp + Lane() / 8, own_vector = Lane() % 8;
  const int row_vectors = p.depth / kVectorSize;
  const RowSlots& slots = p.problem.row_slots;
  ForEachWork<Weights>(p, [&](const Work& work, int steps) TE_INLINE {
    int32_t rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rows[pass] = work.first_row + Min(own_row + pass * kApart, work.rows - 1);
      if (slots.slots) rows[pass] = __ldcg(slots.slots + rows[pass]);
    }
    const Vector* sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      uint32_t row = rows[pass];
      if (slots.slots) row = uint32_t(slots.Clamp(rows[pass])) / uint32_t(slots.top_k);
      sources[pass] = static_cast<const Vector*>(p.problem.in) + uint64_t{row} * row_vectors;
      sources[pass] += own_vector;
    }
    if (p.order == Order::kSecond) AwaitRows(p, work);
    // An address serves several steps, since these instructions compete with the math warps'.
    constexpr int kBlocks = Weights::kDepth / 64, kStepsAtOnce = 4 / kBlocks;
    const int rows_left = work.rows - own_row;
#pragma unroll 1
    for (int first = 0; first < steps; first += kStepsAtOnce) {
      const int vectors_left = row_vectors - first * kBlocks * 8 - own_vector;
#pragma unroll
      for (int step = 0; step < kStepsAtOnce; ++step) {
        if (first + step >= steps) break;
        auto& stage = ring.WaitEmpty();
#pragma unroll
        for (int i = 0; i < kBlocks * kPasses; ++i) {
          const int block = i / kPasses, down = i % kPasses * kApart;
          const int vector = (step * kBlocks + block) * 8;
          const uint32_t in_octet = stage.rows[block].Address(own_row + down % 8, own_vector);
          CopyVector(down < rows_left, in_octet + down / 8 * sizeof(Rows<8>),
                     sources[i % kPasses] + vector, vector < vectors_left);
        }
        sm90::ArriveAfterCopies(ring.Full());
        ring.Advance();
      }
#pragma unroll
      for (const Vector*& source : sources) source += kStepsAtOnce * kBlocks * 8;
    }
    if constexpr (Weights::kTakesUpdate) {
#pragma unroll 1
      for (int step = 0; steps > 0 && step < p.update_steps; ++step, ring.Advance()) {
        UpdateSteps<Weights>::CopyRows(p, work, step, ring.WaitEmpty(), warp * kWarpSize + Lane());
        sm90::ArriveAfterCopies(ring.Full());
      }
    }
  });
  // A thread must not leave while its copies and their arrivals are under way.
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <typename Weights, typename Ring>
__device__ __forceinline__ void MultiplyAndStore(const Product& p, Ring ring,
                                                 Header<Weights>& header, int warp, bool helps) {
  using S = typename Weights::S;
  const int teams = Weights::kHasHelpers ? p.teams : 1;
  ring.TakeTurns(helps, teams);
  const int warpgroup = warp / kWarpgroupWarps;
  ForEachWork<Weights>(p, [&](const Work& work, int steps) TE_INLINE {
    Epilogue<Weights> epilogue(p, work, warpgroup, warp % kWarpgroupWarps);
    Sums<S::kRows> sums = {};
    if (teams == 2) steps = (steps + !helps) / 2;
    if (steps > 0) {
      constexpr int kStep = Weights::kHeightStep;
      WithConstant<1, S::kRows / kStep>(CeilDiv(work.rows, kStep), [&](auto count) TE_INLINE {
        Weights::template Multiply<count.value * kStep>(ring, header.spare, steps, warp, sums);
      });
      if constexpr (Weights::kTakesUpdate) {
        UpdateSteps<Weights>::Multiply(ring, p.update_steps, warp, sums);
      }
    }
    if constexpr (Weights::kHasHelpers) {
      if (helps) return header.spare.Give(sums, warp * kWarpSize + Lane());
      if (teams == 2) header.spare.AddTo(sums, warp * kWarpSize + Lane());
    }
    epilogue.Finish(sums, header.staging[warpgroup]);
  });
}

// Half as many blocks of twice the threads have the same registers each, and room for helpers.
template <typename Weights>
__global__ void __launch_bounds__(Weights::S::kThreads << Weights::kHasHelpers,
                                  Weights::kMostBlocks >> Weights::kHasHelpers)
    StreamingKernel(const __grid_constant__ Product p) {
  using S = typename Weights::S;
  using Stage = typename Weights::Stage;
  extern __shared__ __align__(1024) char memory[];
  auto& header = *reinterpret_cast<Header<Weights>*>(memory);
  const Cursor<Stage> ring(header.barriers, reinterpret_cast<Stage*>(&header + 1), p.stages);
  const int warp = Uniform(threadIdx.x / kWarpSize);

  if (threadIdx.x < p.stages) {
    header.barriers.full[threadIdx.x].init(1 + S::kRowWarps * kWarpSize);
    header.barriers.empty[threadIdx.x].init(S::kMathWarps);
    cutlass::arch::fence_barrier_init();
  } else if (warp == S::kMathWarps && Lane() < 2) {
    cute::prefetch_tma_descriptor(&p.value_maps[Lane()]);
    if (p.problem.matrices[0].format >= WeightFormat::kMxfp4) {
      cute::prefetch_tma_descriptor(&p.scale_maps[Lane()]);
    }
  }
  __syncthreads();
  // A second product starts only after every block of the first has passed here. So the list of
  // tiles is whole by then, and no block waits for one that has yet to start.
  if (p.order != Order::kSecond) cudaGridDependencySynchronize();
  if (!p.delays_next) cudaTriggerProgrammaticLaunchCompletion();

  constexpr int kFirstHelper = S::kThreads / kWarpSize;
  if (const bool helps = Weights::kHasHelpers && warp >= kFirstHelper;
      helps || warp < S::kMathWarps) {
    if constexpr (S::kMovesRegisters)
      cutlass::arch::warpgroup_reg_alloc<S::MathRegisters(Weights::kMostBlocks)>();
    MultiplyAndStore(p, ring, header, helps ? warp - kFirstHelper : warp, helps);
  } else {
    if constexpr (S::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<S::kLoaderRegisters>();
    if (warp == S::kMathWarps) {
      LoadWeights(p, ring, header);
      // Whatever waits for this kernel then waits for the first product too.
      if (p.order == Order::kSecond && blockIdx.x == gridDim.x - 1) cudaGridDependencySynchronize();
    } else if (warp <= S::kMathWarps + S::kRowWarps) {
      LoadRows<Weights>(p, ring, warp - S::kMathWarps - 1);
    }
  }
}

template <typename Weights>
Kernel KernelOf() {
  using S = typename Weights::S;
  return {StreamingKernel<Weights>,
          S::kThreads,
          S::kWarpgroups,
          Weights::kDepth,
          sizeof(typename Weights::Stage),
          sizeof(Header<Weights>),
          Weights::kMostBlocks,
          Weights::kHasHelpers};
}

}  // namespace te_jax::serving
