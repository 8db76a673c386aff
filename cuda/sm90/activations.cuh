#pragma once

#include <type_traits>

#include "cc/base/experts.h"
#include "cuda/sm90/constant.cuh"

namespace te_jax::sm90 {

// An activation's value and its derivatives. An ungated one ignores `up`.
struct Activated {
  float value;
  float by_gate;
  float by_up;
};

struct Sloped {
  float value;
  float slope;
};

__device__ __forceinline__ float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// x * sigmoid(z), given z and dz/dx. SiLU and GELU's tanh form are both of this kind.
__device__ __forceinline__ Sloped TimesSigmoid(float x, float z, float z_slope) {
  constexpr float kLog2E = 1.44269504f;
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-kLog2E * z));
  const float sigmoid = Reciprocal(1 + power), value = x * sigmoid;
  return {value, sigmoid + (value - value * sigmoid) * z_slope};
}

__device__ __forceinline__ Sloped Gelu(float x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
  return TimesSigmoid(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
}

// Comparisons, not fminf and fmaxf, so that NaN passes through.
template <Activation kActivation>
__device__ __forceinline__ Activated Activate(float gate, float up) {
  if constexpr (kActivation == Activation::kClampedSwiGlu) {
    constexpr float kLimit = 7, kSharpness = 1.702f;
    const float g = gate > kLimit ? kLimit : gate;
    const float u = (up > kLimit ? kLimit : up < -kLimit ? -kLimit : up) + 1;
    const Sloped s = TimesSigmoid(g, kSharpness * g, kSharpness);
    return {u * s.value, gate > kLimit ? 0 : u * s.slope, fabsf(up) > kLimit ? 0 : s.value};
  } else if constexpr (IsGated(kActivation)) {
    const Sloped s = kActivation == Activation::kGeGlu ? Gelu(gate) : TimesSigmoid(gate, gate, 1);
    return {up * s.value, up * s.slope, s.value};
  } else if constexpr (kActivation == Activation::kGelu) {
    const Sloped s = Gelu(gate);
    return {s.value, s.slope, 0};
  } else {
    const float relu = gate < 0 ? 0 : gate;
    if (kActivation == Activation::kRelu) return {relu, gate > 0 ? 1.f : 0.f, 0};
    return {relu * relu, 2 * relu, 0};
  }
}

// Calls `function` with `activation` as a compile-time constant.
template <typename Function>
__device__ __forceinline__ void WithActivation(Activation activation, Function function) {
  WithConstant<0, int(Activation::kSquaredRelu)>(int(activation), [&](auto code) TE_INLINE {
    function(std::integral_constant<Activation, Activation(code.value)>());
  });
}

}  // namespace te_jax::sm90
