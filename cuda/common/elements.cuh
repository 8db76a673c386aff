#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cc/base/dtype.h"

// Conversions between fp32 and narrower floats. Those of 16 bits lie in pairs in one register.
namespace te_jax {

template <typename T>
__device__ __forceinline__ uint32_t Pack(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <typename T>
__device__ __forceinline__ float2 Unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
}

// A 16-byte vector, widened.
struct Floats {
  float values[8];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <typename T>
__device__ __forceinline__ Floats Widen(const uint4& vector) {
  const float2 a = Unpack<T>(vector.x), b = Unpack<T>(vector.y);
  const float2 c = Unpack<T>(vector.z), d = Unpack<T>(vector.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

template <typename T>
__device__ __forceinline__ uint4 Narrow(const Floats& f) {
  return {Pack<T>(f[0], f[1]), Pack<T>(f[2], f[3]), Pack<T>(f[4], f[5]), Pack<T>(f[6], f[7])};
}

// __frcp_rn without its branch for numbers near the ends of the range, which no FP8 scale is.
__device__ __forceinline__ float InverseOfScale(float scale) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(scale));
  return __fmaf_rn(guess, __fmaf_rn(-scale, guess, 1), guess);
}

// Calls `function` with a value of the 16-bit type that `dtype` names.
template <typename Function>
auto WithElementType(DType dtype, Function function) {
  return dtype == DType::kF16 ? function(__half{}) : function(__nv_bfloat16{});
}

}  // namespace te_jax
