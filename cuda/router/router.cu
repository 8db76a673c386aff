#include <cstdint>

#include "cc/base/router.h"
#include "cuda/common/cuda_status.h"
#include "cuda/common/warp.cuh"
#include "cuda/router/router.h"
#include "cuda/router/warp_team.cuh"

// A warp routes each share of the tokens.
namespace te_jax::router {
namespace {

constexpr int kWarps = 4;
constexpr int kMostExpertsPerLane = 16;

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
