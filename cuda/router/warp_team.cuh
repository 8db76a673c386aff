#pragma once

#include <cstdint>

#include "cuda/common/warp.cuh"

// A warp as the team of cc/base/router.h. Lane l owns experts l, l + 32, and so on.
namespace te_jax::router {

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

}  // namespace te_jax::router
