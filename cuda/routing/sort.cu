#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "cc/base/groups.h"
#include "cuda/common/cuda_status.h"
#include "cuda/routing/routing.h"
#include "cuda/routing/warp.cuh"

// Each block owns a run of consecutive slots, and each of its warps a part of that run. A slot's
// row is its bin's first row plus the slots of that bin in earlier blocks, warps and lanes.
namespace te_jax::routing {
namespace {

constexpr int kThreads = 1024;
// Leaves room for the scan within the 48 KiB that a kernel gets without asking.
constexpr int kOrdinarySharedBytes = 44 * 1024;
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

// Turns each warp's count of each bin into the first row that the warp fills in that bin.
__device__ void CountsToRows(const SortSlots& sort, int32_t* counts, int32_t warps) {
  using Scan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const int32_t bins = sort.Bins(), this_block = blockIdx.x;
  int32_t rows_done = 0;
  for (int32_t first = 0; first < bins; first += kThreads) {
    const int32_t bin = first + threadIdx.x;
    int32_t size = 0, in_earlier_blocks = 0;
    if (bin < bins && sort.blocks == 1) {
      for (int32_t warp = 0; warp < warps; ++warp) size += counts[warp * bins + bin];
    } else if (bin < bins) {
#pragma unroll 16
      for (int32_t block = 0; block < sort.blocks; ++block) {
        const int32_t count = sort.histograms[block * bins + bin];
        size += count;
        in_earlier_blocks += block < this_block ? count : 0;
      }
    }
    int32_t in_earlier_bins, total;
    Scan(storage).ExclusiveSum(size, in_earlier_bins, total);
    if (bin < sort.num_experts && this_block == 0) sort.group_sizes[bin] = size;
    if (bin < bins) {
      int32_t row = rows_done + in_earlier_bins + in_earlier_blocks;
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
    const int32_t bin = slot < run.end ? sort.Bin(slot) : -1;
    const uint32_t peers = __match_any_sync(kAllLanes, bin);
    const int32_t ahead = __popc(peers & ((1u << lane) - 1));
    if (bin >= 0) sort.Place(slot, bin, own[bin] + ahead);
    __syncwarp();
    if (bin >= 0 && ahead == 0) own[bin] += __popc(peers);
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

}  // namespace te_jax::routing
