#pragma once

#include <cstdint>

#include "cc/base/activations.h"
#include "cc/base/experts.h"
#include "cuda/common/elements.cuh"

// What every epilogue of an ExpertsDownGrad computes.
namespace te_jax {

// The routing weight of one of `rows` sorted rows from `first` on, and 1 past them.
__device__ __forceinline__ float WeightOfRow(const ExpertsDownGrad& problem, int32_t first,
                                             int32_t rows, int row) {
  if (!problem.weights || row >= rows) return 1;
  return problem.weights[problem.row_slots.Slot(first + row)];
}

// On one vector of a row, turns the pre-activations `gate` and `up` into their gradients, and the
// activations' gradient `g` into the weighted activations. Returns its term of the weight's
// gradient.
template <typename Function>
__device__ __forceinline__ float TakeGradient(const ActivationParameters& parameters, float weight,
                                              Floats& g, Floats& gate, Floats& up) {
  float dot = 0;
#pragma unroll
  for (int i = 0; i < int{sizeof(Floats) / sizeof(float)}; ++i) {
    const Activated a = Function::Apply(gate[i], up[i], parameters);
    dot += g[i] * a.value;
    gate[i] = weight * g[i] * a.by_gate;
    up[i] = weight * g[i] * a.by_up;
    g[i] = weight * a.value;
  }
  return dot;
}

}  // namespace te_jax
