#include "cc/base/activations.h"

#include <cmath>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace te_jax {
namespace {

constexpr ActivationParameters kPlain{1, INFINITY, 0}, kClamped{1.5, 3, 0.25};

Activated Apply(const char* name, const ActivationParameters& parameters, float gate, float up) {
  Activation activation;
  EXPECT_TRUE(Activation::Find(name, parameters, &activation).ok());
  Activated result;
  Activations::With(activation.row,
                    [&](auto function) { result = function.Apply(gate, up, parameters); });
  return result;
}

TEST(Activations, SlopesAreTheValuesDerivatives) {
  constexpr float kStep = 1.0f / 256;
  for (const char* name : {"swiglu", "geglu", "gelu", "relu", "squared_relu"}) {
    for (const ActivationParameters& parameters : {kPlain, kClamped}) {
      const auto value = [&](float g, float u) { return Apply(name, parameters, g, u).value; };
      for (const float g : {-4.0f, -0.5f, 0.75f, 4.0f}) {
        for (const float u : {-4.0f, 0.5f, 4.0f}) {
          const Activated a = Apply(name, parameters, g, u);
          EXPECT_NEAR(a.by_gate, (value(g + kStep, u) - value(g - kStep, u)) / (2 * kStep), 1e-3);
          EXPECT_NEAR(a.by_up, (value(g, u + kStep) - value(g, u - kStep)) / (2 * kStep), 1e-3);
        }
      }
      EXPECT_TRUE(std::isnan(value(NAN, 1))) << name;
    }
  }
}

TEST(Activations, SwiGluTakesEachParameterOnItsOwn) {
  for (const ActivationParameters& p :
       {kPlain, kClamped, {2, INFINITY, 0}, {1, 3, 0}, {1, INFINITY, 1}}) {
    const double g = std::fmin(4, p.limit), u = std::fmax(-5, -p.limit) + p.up_bias;
    EXPECT_FLOAT_EQ(Apply("swiglu", p, 4, -5).value, g / (1 + std::exp(-p.alpha * g)) * u);
    EXPECT_TRUE(std::isnan(Apply("swiglu", p, 1, NAN).value));
  }
}

TEST(Activations, TheGradientPassesWholeAtTheLimit) {
  const Activated at_limit = Apply("swiglu", kClamped, 3, -3);
  const Activated unlimited = Apply("swiglu", {kClamped.alpha, INFINITY, kClamped.up_bias}, 3, -3);
  EXPECT_EQ(at_limit.by_gate, unlimited.by_gate);
  EXPECT_EQ(at_limit.by_up, unlimited.by_up);
}

TEST(Activations, PlainSwiGluHasARowOfItsOwnAndAnUnknownNameIsRefused) {
  Activation plain, clamped;
  ASSERT_TRUE(Activation::Find("swiglu", kPlain, &plain).ok());
  ASSERT_TRUE(Activation::Find("swiglu", kClamped, &clamped).ok());
  EXPECT_NE(plain.row, clamped.row);
  EXPECT_THAT(Activation::Find("tanh", kPlain, &plain).message(),
              testing::HasSubstr("no activation called 'tanh'"));
}

}  // namespace
}  // namespace te_jax
