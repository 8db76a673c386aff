#pragma once

#include <cstdint>

#include "cc/base/serving/problems.h"
#include "cuda/common/warp.cuh"

// How one block makes a list of tiles.
namespace te_jax::serving {

inline constexpr int kListThreads = 512;
inline constexpr int kListWarps = kListThreads / kWarpSize;

// The sum of `own` over the threads before this one, and in `total` over them all. `totals` is
// shared memory, which may be used again after the next barrier.
template <typename T>
__device__ __forceinline__ T SumBefore(T own, T (&totals)[kListWarps], T* total) {
  T sum = own;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T other = __shfl_up_sync(kAllLanes, sum, distance);
    if (Lane() >= distance) sum += other;
  }
  const int own_warp = threadIdx.x / kWarpSize;
  if (Lane() == kWarpSize - 1) totals[own_warp] = sum;
  __syncthreads();
  *total = 0;
#pragma unroll
  for (int warp = 0; warp < kListWarps; ++warp) {
    if (warp == own_warp) sum += *total;
    *total += totals[warp];
  }
  return sum - own;
}

__device__ __forceinline__ void ListGroup(RowTile* list, int32_t count, int32_t group,
                                          int32_t first_row, int32_t rows) {
#pragma unroll 1
  for (int32_t index = 0; index < count; ++index) {
    list[index] = CutRows(group, first_row, rows, index, count);
  }
}

__device__ __forceinline__ void EndList(const RowTiles& tiles, int32_t count) {
#pragma unroll 1
  for (int32_t i = count + threadIdx.x; i < tiles.capacity; i += kListThreads) tiles.list[i] = {};
}

}  // namespace te_jax::serving
