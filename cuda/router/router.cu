#include <cstdint>

#include "cc/base/router.h"
#include "cuda/common/cuda_status.h"
#include "cuda/common/warp.cuh"
#include "cuda/router/router.h"

// A warp routes each share of the tokens. Lane l owns experts l, l + 32, and so on.
namespace te_jax::router {
namespace {

constexpr int kWarps = 4;
constexpr int kMostExpertsPerLane = 16;

template <int kCount>
struct RowsInRegisters {
  template <typename T>
  struct Row {
    T values[kCount];

    __device__ T& operator[](int i) { return values[i]; }
    __device__ T operator[](int i) const { return values[i]; }
  };

  int32_t member;
  int32_t num_experts;

  template <typename T>
  __device__ Row<T> MakeRow(T*) const {
    return {};
  }

  template <typename Function>
  __device__ __forceinline__ void Each(Function function) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) function(i, member + i * kWarpSize);
  }

  template <typename Function>
  __device__ __forceinline__ void Each(int32_t begin, int32_t end, Function function) const {
    Each([&](int i, int32_t expert) {
      if (expert >= begin && expert < end) function(i, expert);
    });
  }
};

template <typename Rows>
struct Warp : Rows {
  __device__ bool Leads() const { return this->member == 0; }
  __device__ uint32_t Max(uint32_t key) const { return __reduce_max_sync(kAllLanes, key); }
  __device__ int32_t Min(int32_t id) const { return __reduce_min_sync(kAllLanes, id); }
  __device__ int32_t Sum(int32_t count) const { return __reduce_add_sync(kAllLanes, count); }
  __device__ float Sum(float value) const { return WarpSum(value); }
};

// Left to choose, ptxas spills registers to fit more blocks on an SM than a launch has for it.
template <typename Score, typename Rows>
__global__ void __launch_bounds__(kWarps* kWarpSize, /*blocks=*/4)
    RouteKernel(const __grid_constant__ Route route) {
  // The shuffle tells the compiler that a warp never diverges over its share.
  const int32_t share = blockIdx.x * kWarps + __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (share >= route.shares) return;
  const Warp<Rows> warp{{static_cast<int32_t>(threadIdx.x % kWarpSize), route.num_experts}};
  Router<Score, Warp<Rows>>(route, warp, share).Run();
}

template <typename Score, int kCount = 1>
auto KernelFor(int32_t num_experts) {
  if constexpr (kCount > kMostExpertsPerLane) {
    return RouteKernel<Score, RowsInMemory<kWarpSize>>;
  } else {
    const bool fits = num_experts <= kCount * kWarpSize;
    return fits ? RouteKernel<Score, RowsInRegisters<kCount>>
                : KernelFor<Score, 2 * kCount>(num_experts);
  }
}

}  // namespace

Status Launch(const Route& route, cudaStream_t stream) {
  void (*kernel)(Route) = nullptr;
  Scores::With(route.score,
               [&](auto score) { kernel = KernelFor<decltype(score)>(route.num_experts); });
  kernel<<<CeilDiv(route.shares, kWarps), kWarps * kWarpSize, 0, stream>>>(route);
  return ToStatus(cudaGetLastError(), "RouteKernel");
}

}  // namespace te_jax::router
