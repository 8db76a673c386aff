#include "cc/base/scores.h"

#include <cfloat>
#include <cmath>

#include "gtest/gtest.h"

namespace te_jax::router {
namespace {

constexpr float kLogits[] = {-FLT_MAX, -1e30, -1e4, -210, -205, -110, -90, -21,  -19,    -1,
                             -1e-9,    0,     0.5,  19,   21,   90,   1e4, 1e30, FLT_MAX};

double LogSoftplus(double x) {
  return x < -40 ? x : std::log(std::fmax(x, 0) + std::log1p(std::exp(-std::fabs(x))));
}

// `log_score` is the definition, in float64.
template <typename Score, typename LogScore>
void CheckScore(LogScore log_score) {
  const auto expect_near = [](double actual, double wanted, double floor) {
    EXPECT_NEAR(actual, wanted, 1e-5 * std::fabs(wanted) + floor);
  };
  for (const float max : kLogits) {
    SCOPED_TRACE(max);
    const float top = Score::Relative(max, max);
    ASSERT_GE(top, 0.5);
    expect_near(Score::Log(max), log_score(max), 1e-6);
    expect_near(top * Score::Unit(max, top), std::exp(log_score(max)), 1e-37);
    EXPECT_EQ(Score::Relative(-INFINITY, max), 0);
    EXPECT_TRUE(std::isnan(Score::Relative(NAN, max)));
    for (const float logit : kLogits) {
      if (logit > max) break;
      const double share = std::exp(log_score(logit) - log_score(max));
      expect_near(Score::Relative(logit, max) / top, share, 1e-37);
    }
  }
}

TEST(Scores, SigmoidHoldsForEveryFiniteLogit) {
  CheckScore<Sigmoid>(
      [](double x) { return std::fmin(x, 0) - std::log1p(std::exp(-std::fabs(x))); });
}

TEST(Scores, SqrtSoftplusHoldsForEveryFiniteLogit) {
  CheckScore<SqrtSoftplus>([](double x) { return LogSoftplus(x) / 2; });
}

}  // namespace
}  // namespace te_jax::router
