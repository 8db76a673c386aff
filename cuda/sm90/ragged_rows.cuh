#pragma once

#include "cc/base/experts.h"
#include "cc/base/groups.h"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/plan.h"

namespace te_jax::sm90 {

inline Strips StripsOf(const ExpertsUp& problem) {
  return IsGated(problem.activation) ? Strips::Gated(problem.expert_size)
                                     : Strips::Adjacent(problem.expert_size);
}

// Plans and launches a product of ragged rows and each group's `weights`. The product's rows and
// epilogue are set up already. `depth` is the reduction's length in 16-bit elements.
template <typename P>
Status LaunchRaggedRows(P& product, const Groups& groups, const void* weights, int64_t depth,
                        const Strips& strips, UnusedRows unused, const Launcher& launcher) {
  TE_RETURN_IF_ERROR(product.columns.Init(weights, groups.count, depth, strips.columns));
  product.strips = strips;
  product.schedule = ProductSchedule::For(depth, strips.Tiles(), P::Math::kRowStep);

  product.plan = static_cast<Plan*>(launcher.scratch);
  TE_RETURN_IF_ERROR(PlanProduct(groups, product.schedule, unused, product.plan, launcher.stream));
  return LaunchProduct(product, launcher);
}

}  // namespace te_jax::sm90
