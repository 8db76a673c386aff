#include "cuda/common/cuda_status.h"
#include "cuda/common/warp.cuh"
#include "cuda/ep/ep.h"

// A block for each receiver and run walks over the run's tokens in order. The ids are small enough
// to stay in L2, and no block waits for another, so there are no atomics and the order is the
// tokens' own.
namespace te_jax::ep {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
static_assert(kMaxRuns <= kThreads, "a thread reads one run's load");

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
  __shared__ Load warp_totals[kWarps];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const Load in_warp = WarpPrefix(load);
  if (lane == kWarpSize - 1) warp_totals[warp] = in_warp + load;
  __syncthreads();
  const Load warp_total = lane < kWarps ? warp_totals[lane] : Load{};
  __syncthreads();  // The next call writes the totals again.
  const Load warp_prefix = WarpPrefix(warp_total);
  return {Shuffle(warp_prefix, warp) + in_warp, Shuffle(warp_prefix + warp_total, kWarpSize - 1)};
}

__global__ void __launch_bounds__(kThreads) EpCountKernel(Count count) {
  const int run = blockIdx.x, receiver = blockIdx.y, end = count.slots.RunBegin(run + 1);
  Load load = {};
  for (int token = count.slots.RunBegin(run) + threadIdx.x; token < end; token += kThreads) {
    load = load + count.slots.LoadOf(token, receiver);
  }
  const Load total = BlockScan(load).total;
  if (threadIdx.x == 0) count.loads[receiver * count.slots.runs + run] = total;
}

__global__ void __launch_bounds__(kThreads) EpSegmentsKernel(Itinerary itinerary) {
  for (int rank = threadIdx.x; rank < itinerary.slots.ranks; rank += kThreads)
    itinerary.LayOutReceiver(rank);
  __syncthreads();
  for (int rank = threadIdx.x; rank < itinerary.slots.ranks; rank += kThreads)
    itinerary.LayOutSender(rank);
}

__global__ void __launch_bounds__(kThreads) EpPlaceKernel(Itinerary itinerary) {
  const int run = blockIdx.x, receiver = blockIdx.y, end = itinerary.slots.RunBegin(run + 1);
  const int room = itinerary.Room(receiver);
  const Load* runs = itinerary.own_loads + receiver * itinerary.slots.runs;
  Load before = BlockScan(threadIdx.x < run ? runs[threadIdx.x] : Load{}).total;
  for (int first = itinerary.slots.RunBegin(run); first < end; first += kThreads) {
    const int token = first + threadIdx.x;
    const bool real = token < end;
    const Scan scan = BlockScan(real ? itinerary.slots.LoadOf(token, receiver) : Load{});
    if (real) itinerary.PlaceToken(token, receiver, before + scan.prefix, room);
    before = before + scan.total;
  }
}

dim3 GridOf(const Slots& slots) { return dim3(slots.runs, slots.ranks); }

}  // namespace

Status Launch(const Count& count, cudaStream_t stream) {
  EpCountKernel<<<GridOf(count.slots), kThreads, 0, stream>>>(count);
  return ToStatus(cudaGetLastError(), "EpCountKernel");
}

Status Launch(const Itinerary& itinerary, cudaStream_t stream) {
  EpSegmentsKernel<<<1, kThreads, 0, stream>>>(itinerary);
  TE_RETURN_IF_ERROR(ToStatus(cudaGetLastError(), "EpSegmentsKernel"));
  EpPlaceKernel<<<GridOf(itinerary.slots), kThreads, 0, stream>>>(itinerary);
  return ToStatus(cudaGetLastError(), "EpPlaceKernel");
}

}  // namespace te_jax::ep
