#pragma once

#include <cstdint>

namespace te_jax {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }

// Every lane gets the same bits, since each addition is made in both orders by the two lanes.
template <typename T>
__device__ __forceinline__ T WarpSum(T value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

}  // namespace te_jax
