#pragma once

// Index arithmetic carries this mark so that kernels and host tests run the same code.
#ifdef __CUDACC__
#define TE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TE_HOST_DEVICE inline
#endif

namespace te_jax {

template <typename T>
TE_HOST_DEVICE constexpr T Min(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
TE_HOST_DEVICE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
TE_HOST_DEVICE constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
TE_HOST_DEVICE constexpr T RoundUp(T value, T multiple) {
  return CeilDiv(value, multiple) * multiple;
}

}  // namespace te_jax
