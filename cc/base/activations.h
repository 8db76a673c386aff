#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include "cc/base/choices.h"
#include "cc/base/constant.h"
#include "cc/base/host_device.h"
#include "cc/base/status.h"

// The activations that kernels fuse. Each is a row of `Activations`, and provides:
//
//   kName                        what programs call it
//   kHalves                      2 if it takes a gate and an up value; with 1, it ignores `up`
//   Apply(gate, up, parameters)  its value and derivatives
//
// They use comparisons, not fminf and fmaxf, so that NaN passes through.
namespace te_jax {

struct Activated {
  float value;
  float by_gate;
  float by_up;
};

// Only SwiGLU has any so far.
struct ActivationParameters {
  float alpha;
  float limit;
  float up_bias;
};

struct Sloped {
  float value;
  float slope;
};

TE_HOST_DEVICE float FastSigmoid(float z) {
#ifdef __CUDA_ARCH__
  constexpr float kLog2E = 1.44269504f;
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-kLog2E * z));
  float sigmoid = 1 + power;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return sigmoid;
#else
  return 1 / (1 + expf(-z));
#endif
}

// x * sigmoid(z), given z and dz/dx. SiLU and GELU's tanh form are both of this kind.
TE_HOST_DEVICE Sloped TimesSigmoid(float x, float z, float z_slope) {
  const float sigmoid = FastSigmoid(z), value = x * sigmoid;
  return {value, sigmoid + (value - value * sigmoid) * z_slope};
}

TE_HOST_DEVICE Sloped TanhGelu(float x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
  return TimesSigmoid(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
}

TE_HOST_DEVICE Activated Gate(Sloped gate, float up) {
  return {up * gate.value, up * gate.slope, gate.value};
}

struct SwiGlu {
  static constexpr char kName[] = "swiglu";
  static constexpr int kHalves = 2;

  // At the limit itself, the gradient passes whole.
  TE_HOST_DEVICE static Activated Apply(float gate, float up, const ActivationParameters& p) {
    const float g = gate > p.limit ? p.limit : gate;
    const float u = (up > p.limit ? p.limit : up < -p.limit ? -p.limit : up) + p.up_bias;
    const Activated a = Gate(TimesSigmoid(g, p.alpha * g, p.alpha), u);
    return {a.value, gate > p.limit ? 0 : a.by_gate, fabsf(up) > p.limit ? 0 : a.by_up};
  }
};

// SwiGLU where its parameters change nothing, in fewer instructions.
struct PlainSwiGlu {
  static constexpr char kName[] = "plain_swiglu";
  static constexpr int kHalves = 2;

  static bool Serves(std::string_view name, const ActivationParameters& p) {
    return name == SwiGlu::kName && p.alpha == 1 && p.limit == INFINITY && p.up_bias == 0;
  }

  TE_HOST_DEVICE static Activated Apply(float gate, float up, const ActivationParameters&) {
    return Gate(TimesSigmoid(gate, gate, 1), up);
  }
};

struct GeGlu {
  static constexpr char kName[] = "geglu";
  static constexpr int kHalves = 2;

  TE_HOST_DEVICE static Activated Apply(float gate, float up, const ActivationParameters&) {
    return Gate(TanhGelu(gate), up);
  }
};

struct Gelu {
  static constexpr char kName[] = "gelu";
  static constexpr int kHalves = 1;

  TE_HOST_DEVICE static Activated Apply(float x, float, const ActivationParameters&) {
    const Sloped s = TanhGelu(x);
    return {s.value, s.slope, 0};
  }
};

struct Relu {
  static constexpr char kName[] = "relu";
  static constexpr int kHalves = 1;

  TE_HOST_DEVICE static Activated Apply(float x, float, const ActivationParameters&) {
    return {x < 0 ? 0 : x, x > 0 ? 1.f : 0.f, 0};
  }
};

struct SquaredRelu {
  static constexpr char kName[] = "squared_relu";
  static constexpr int kHalves = 1;

  TE_HOST_DEVICE static Activated Apply(float x, float, const ActivationParameters&) {
    const float relu = x < 0 ? 0 : x;
    return {relu * relu, 2 * relu, 0};
  }
};

using Activations = Choices<PlainSwiGlu, GeGlu, SwiGlu, Gelu, Relu, SquaredRelu>;

// A row of `Activations` with its parameters.
struct Activation {
  int32_t row;
  ActivationParameters parameters;

  static Status Find(std::string_view name, const ActivationParameters& parameters,
                     Activation* activation) {
    activation->parameters = parameters;
    if (PlainSwiGlu::Serves(name, parameters)) name = PlainSwiGlu::kName;
    return Activations::Find(name, "activation", &activation->row);
  }

  TE_HOST_DEVICE int Halves() const {
    int halves = 0;
    Activations::With(row, [&](auto function) { halves = function.kHalves; });
    return halves;
  }
};

}  // namespace te_jax
