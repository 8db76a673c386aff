#pragma once

#include "cuda/serving/product.h"
#include "cuda/serving/ring.cuh"

namespace te_jax::serving {

// A warp that has its scheduler to itself widens at half the speed. So where blocks are few, each
// has four more math warps, which take every second step and then hand their sums over.
struct HelpersSums {
  float sums[2][kShortTile / 2][kWarpgroupSize];

  // Each helper has the same `thread` as the math thread that it helps.
  __device__ __forceinline__ void Give(const Sums<kShortTile>& own, int thread) {
#pragma unroll
    for (int i = 0; i < kShortTile; ++i) sums[i % 2][i / 2][thread] = own[i % 2][i / 2];
    asm volatile("bar.arrive 2, %0;" ::"n"(2 * kWarpgroupSize) : "memory");
  }

  __device__ __forceinline__ void AddTo(Sums<kShortTile>& own, int thread) const {
    asm volatile("bar.sync 2, %0;" ::"n"(2 * kWarpgroupSize) : "memory");
#pragma unroll
    for (int i = 0; i < kShortTile; ++i) own[i % 2][i / 2] += sums[i % 2][i / 2][thread];
  }
};

}  // namespace te_jax::serving
