#include "cuda/common/cuda_status.h"
#include "cuda/common/warp.cuh"
#include "cuda/ep/ep.h"

// A block for each receiver walks over all tokens in order. The ids are small enough to stay in L2,
// and no block needs another's results, so there are no atomics and the order is the tokens' own.
namespace te_jax::ep {
namespace {

constexpr int kThreads = 1024;
static_assert(kThreads == kWarpSize * kWarpSize, "one warp scans the totals of all warps");

__device__ Load Shuffle(Load load, int lane) {
  return {__shfl_sync(kAllLanes, load.tokens, lane), __shfl_sync(kAllLanes, load.slots, lane)};
}

// The sum over the lanes below this one.
__device__ Load WarpPrefix(Load load) {
  const int lane = threadIdx.x % kWarpSize;
  Load prefix = {};
  for (int step = 1; step < kWarpSize; step *= 2) {
    const Load below = Shuffle(prefix + load, Max(lane - step, 0));
    if (lane >= step) prefix = prefix + below;
  }
  return prefix;
}

struct Scan {
  Load prefix;
  Load total;
};

__device__ Scan BlockScan(Load load) {
  __shared__ Load warp_totals[kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const Load in_warp = WarpPrefix(load);
  if (lane == kWarpSize - 1) warp_totals[warp] = in_warp + load;
  __syncthreads();
  const Load warp_total = warp_totals[lane];
  __syncthreads();  // The next call writes the totals again.
  const Load warp_prefix = WarpPrefix(warp_total);
  return {Shuffle(warp_prefix, warp) + in_warp, Shuffle(warp_prefix + warp_total, kWarpSize - 1)};
}

__global__ void __launch_bounds__(kThreads) EpCountKernel(Count count) {
  const int receiver = blockIdx.x;
  Load load = {};
  for (int token = threadIdx.x; token < count.slots.tokens; token += kThreads) {
    load = load + count.slots.LoadOf(token, receiver);
  }
  const Load total = BlockScan(load).total;
  if (threadIdx.x == 0) count.loads[receiver] = total;
}

__global__ void __launch_bounds__(kThreads) EpSegmentsKernel(Itinerary itinerary) {
  for (int rank = threadIdx.x; rank < itinerary.slots.ranks; rank += kThreads)
    itinerary.LayOutReceiver(rank);
  __syncthreads();
  for (int rank = threadIdx.x; rank < itinerary.slots.ranks; rank += kThreads)
    itinerary.LayOutSender(rank);
}

__global__ void __launch_bounds__(kThreads) EpPlaceKernel(Itinerary itinerary) {
  const int receiver = blockIdx.x;
  const int room = itinerary.Room(receiver);
  Load before = {};
  for (int first = 0; first < itinerary.slots.tokens; first += kThreads) {
    const int token = first + threadIdx.x;
    const bool real = token < itinerary.slots.tokens;
    const Scan scan = BlockScan(real ? itinerary.slots.LoadOf(token, receiver) : Load{});
    if (real) itinerary.PlaceToken(token, receiver, before + scan.prefix, room);
    before = before + scan.total;
  }
}

}  // namespace

Status Launch(const Count& count, cudaStream_t stream) {
  EpCountKernel<<<count.slots.ranks, kThreads, 0, stream>>>(count);
  return ToStatus(cudaGetLastError(), "EpCountKernel");
}

Status Launch(const Itinerary& itinerary, cudaStream_t stream) {
  EpSegmentsKernel<<<1, kThreads, 0, stream>>>(itinerary);
  TE_RETURN_IF_ERROR(ToStatus(cudaGetLastError(), "EpSegmentsKernel"));
  EpPlaceKernel<<<itinerary.slots.ranks, kThreads, 0, stream>>>(itinerary);
  return ToStatus(cudaGetLastError(), "EpPlaceKernel");
}

}  // namespace te_jax::ep
