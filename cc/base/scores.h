#pragma once

#include <cmath>

#include "cc/base/choices.h"
#include "cc/base/host_device.h"

// How a router turns logits into scores. Each way is a row of `Scores`, grows with the logit, and
// provides these, which must hold for every finite logit and pass NaN on:
//
//   kName                 what programs call it
//   Relative(logit, max)  the score, times a factor that keeps a sum of scores whose greatest logit
//                         is `max` from underflowing or overflowing; 0 for a logit of -infinity
//   Unit(max, total)      the score for which 1 then stands, given that sum over all experts
//   Log(logit)            the score's logarithm, up to a constant for each token
//   kSaturates            whether scores round to 1. If so, LogComplement(logit) is log(1 - score).
namespace te_jax::router {

// log(exp(a) + exp(b)).
TE_HOST_DEVICE float LogAddExp(float a, float b) {
  const float high = a > b ? a : b, low = a > b ? b : a;
  return low == -INFINITY ? high : high + log1pf(expf(low - high));
}

struct Softmax {
  static constexpr char kName[] = "softmax";
  static constexpr bool kSaturates = false;

  TE_HOST_DEVICE static float Relative(float logit, float max) { return expf(logit - max); }
  TE_HOST_DEVICE static float Unit(float, float total) { return 1 / total; }
  TE_HOST_DEVICE static float Log(float logit) { return logit; }
};

struct Sigmoid {
  static constexpr char kName[] = "sigmoid";
  static constexpr bool kSaturates = true;

  TE_HOST_DEVICE static float Relative(float logit, float max) {
    const float shift = max < 0 ? max : 0;
    return 1 / (expf(shift) + expf(shift - logit));
  }
  TE_HOST_DEVICE static float Unit(float max, float) { return max < 0 ? expf(max) : 1; }
  TE_HOST_DEVICE static float Log(float logit) { return -LogAddExp(0, -logit); }
  TE_HOST_DEVICE static float LogComplement(float logit) { return Log(-logit); }
};

// sqrt(softplus(logit)). Below 0 it is written as exp(logit / 2) times a factor near 1, since the
// softplus underflows long before its root does.
struct SqrtSoftplus {
  static constexpr char kName[] = "sqrtsoftplus";
  static constexpr bool kSaturates = false;

  TE_HOST_DEVICE static float Relative(float logit, float max) {
    return expf((Negative(logit) - Negative(max)) / 2) * sqrtf(SquaredFactor(logit));
  }
  TE_HOST_DEVICE static float Unit(float max, float) { return expf(Negative(max) / 2); }
  TE_HOST_DEVICE static float Log(float logit) {
    return (Negative(logit) + logf(SquaredFactor(logit))) / 2;
  }

 private:
  TE_HOST_DEVICE static float Negative(float x) { return x < 0 ? x : 0; }

  // softplus(x) / exp(Negative(x))
  TE_HOST_DEVICE static float SquaredFactor(float x) {
    // Far below 0 it rounds to 1, and stopping there avoids 0 / 0.
    const float small = expf(-fabsf(x < -20 ? -20 : x)), rest = log1pf(small);
    return x < 0 ? rest / small : x + rest;
  }
};

using Scores = Choices<Softmax, Sigmoid, SqrtSoftplus>;

}  // namespace te_jax::router
