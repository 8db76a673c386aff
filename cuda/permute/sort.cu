#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "cc/base/groups.h"
#include "cuda/common/cuda_status.h"
#include "cuda/common/warp.cuh"
#include "cuda/permute/permute.h"

// Each block owns a run of consecutive slots, and each of its warps a part of that run. A slot's
// row is its bin's first row plus the slots of that bin in earlier blocks, warps and lanes.
namespace te_jax::permute {
namespace {

constexpr int kThreads = 1024;
constexpr int kLoadsInFlight = 16;
// Leaves room for the static arrays within the 48 KiB that a kernel gets without asking.
constexpr int kOrdinarySharedBytes = 39 * 1024;
constexpr int kMostSharedBytes = (kMaxGroups + 1) * sizeof(int32_t);

struct Run {
  int32_t begin;
  int32_t end;

  __device__ Run Part(int32_t index, int32_t parts) const {
    const int32_t size = CeilDiv(end - begin, parts);
    const int32_t first = Min(begin + index * size, end);
    return {first, Min(first + size, end)};
  }
};

__device__ Run BlockRun(const SortSlots& sort) {
  return Run{0, sort.slots}.Part(blockIdx.x, sort.blocks);
}

__device__ void Clear(int32_t* counts, int32_t size) {
  for (int32_t i = threadIdx.x; i < size; i += kThreads) counts[i] = 0;
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) CountSlotsKernel(SortSlots sort) {
  extern __shared__ int32_t counts[];  // [bins]
  Clear(counts, sort.Bins());
  const Run run = BlockRun(sort);
#pragma unroll 4
  for (int32_t slot = run.begin + threadIdx.x; slot < run.end; slot += kThreads) {
    atomicAdd(&counts[sort.Bin(slot)], 1);
  }
  __syncthreads();
  for (int32_t bin = threadIdx.x; bin < sort.Bins(); bin += kThreads) {
    sort.histograms[blockIdx.x * sort.Bins() + bin] = counts[bin];
  }
}

// Sums over the blocks' histograms, for the bin `first + threadIdx.x`.
struct BinSums {
  int32_t all = 0;
  int32_t earlier = 0;  // Of the blocks before this one.
};

__device__ BinSums SumHistograms(const SortSlots& sort, int32_t first) {
  __shared__ int32_t all[kThreads], earlier[kThreads];
  all[threadIdx.x] = earlier[threadIdx.x] = 0;
  __syncthreads();
  // With few bins, several threads share one, so that each has a single batch of loads to wait for.
  const int32_t bins = Min(sort.Bins() - first, kThreads), helpers = kThreads / bins;
  const int32_t bin = threadIdx.x % bins, helper = threadIdx.x / bins, this_block = blockIdx.x;
  if (helper < helpers) {
    BinSums own;
    for (int32_t start = helper; start < sort.blocks; start += kLoadsInFlight * helpers) {
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int32_t block = start + i * helpers;
        const int32_t count =
            block < sort.blocks ? sort.histograms[block * sort.Bins() + first + bin] : 0;
        own.all += count;
        own.earlier += block < this_block ? count : 0;
      }
    }
    atomicAdd(&all[bin], own.all);
    atomicAdd(&earlier[bin], own.earlier);
  }
  __syncthreads();
  return {all[threadIdx.x], earlier[threadIdx.x]};
}

// Turns each warp's count of each bin into the first row that the warp fills in that bin.
__device__ void CountsToRows(const SortSlots& sort, int32_t* counts, int32_t warps) {
  using Scan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const int32_t bins = sort.Bins();
  int32_t rows_done = 0;
  for (int32_t first = 0; first < bins; first += kThreads) {
    const int32_t bin = first + threadIdx.x;
    BinSums sums;
    if (sort.blocks > 1) {
      sums = SumHistograms(sort, first);
    } else if (bin < bins) {
      for (int32_t warp = 0; warp < warps; ++warp) sums.all += counts[warp * bins + bin];
    }
    int32_t in_earlier_bins, total;
    Scan(storage).ExclusiveSum(sums.all, in_earlier_bins, total);
    if (bin < sort.num_experts && blockIdx.x == 0) sort.group_sizes[bin] = sums.all;
    if (bin < bins) {
      int32_t row = rows_done + in_earlier_bins + sums.earlier;
      for (int32_t warp = 0; warp < warps; ++warp) {
        const int32_t count = counts[warp * bins + bin];
        counts[warp * bins + bin] = row;
        row += count;
      }
    }
    rows_done += total;
    __syncthreads();
  }
}

// The lanes that hold the same `value`, which is at most `most`. A vote on each bit is much quicker
// than __match_any_sync where most values differ.
__device__ uint32_t LanesWith(int32_t value, int32_t most) {
  uint32_t lanes = kAllLanes;
  for (int32_t bit = 1; bit <= most; bit *= 2) {
    const uint32_t set = __ballot_sync(kAllLanes, value & bit);
    lanes &= value & bit ? set : ~set;
  }
  return lanes;
}

// Only the first `warps` warps own slots; all of them scan.
__global__ void __launch_bounds__(kThreads) PlaceSlotsKernel(SortSlots sort, int32_t warps) {
  extern __shared__ int32_t counts[];  // [warps, bins]
  Clear(counts, warps * sort.Bins());
  const int32_t warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const Run run = warp < warps ? BlockRun(sort).Part(warp, warps) : Run{};
  int32_t* own = counts + warp * sort.Bins();
#pragma unroll 4
  for (int32_t slot = run.begin + lane; slot < run.end; slot += kWarpSize) {
    atomicAdd(&own[sort.Bin(slot)], 1);
  }
  __syncthreads();

  CountsToRows(sort, counts, warps);

  for (int32_t first = run.begin; first < run.end; first += kWarpSize) {
    const int32_t slot = first + lane;
    const bool real = slot < run.end;
    const int32_t bin = real ? sort.Bin(slot) : sort.Bins();
    const uint32_t peers = LanesWith(bin, sort.Bins());
    const int32_t ahead = __popc(peers & ((1u << lane) - 1));
    if (real) sort.Place(slot, bin, own[bin] + ahead);
    __syncwarp();
    if (real && ahead == 0) own[bin] += __popc(peers);
    __syncwarp();
  }
}

}  // namespace

Status Launch(const SortSlots& sort, cudaStream_t stream) {
  const int32_t histogram_bytes = sort.Bins() * sizeof(int32_t);
  if (histogram_bytes > kOrdinarySharedBytes) {
    constexpr auto kLimit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    TE_RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(CountSlotsKernel, kLimit, kMostSharedBytes));
    TE_RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(PlaceSlotsKernel, kLimit, kMostSharedBytes));
  }
  if (sort.blocks > 1) {
    CountSlotsKernel<<<sort.blocks, kThreads, histogram_bytes, stream>>>(sort);
    TE_RETURN_IF_ERROR(ToStatus(cudaGetLastError(), "CountSlotsKernel"));
  }
  const int32_t useful = Min(CeilDiv(sort.slots, sort.blocks * kWarpSize), kThreads / kWarpSize);
  const int32_t warps = Max(1, Min(useful, kOrdinarySharedBytes / histogram_bytes));
  PlaceSlotsKernel<<<sort.blocks, kThreads, warps * histogram_bytes, stream>>>(sort, warps);
  return ToStatus(cudaGetLastError(), "PlaceSlotsKernel");
}

}  // namespace te_jax::permute
