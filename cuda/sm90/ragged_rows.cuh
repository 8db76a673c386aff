#pragma once

#include "cc/base/experts.h"
#include "cc/base/groups.h"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/work_list.h"

namespace te_jax::sm90 {

inline Strips StripsOf(const ExpertsUp& problem) {
  return problem.activation.Halves() == 2 ? Strips::Gated(problem.expert_size)
                                          : Strips::Adjacent(problem.expert_size);
}

// Lists the work of ragged rows times each group's matrix, and launches it. The product's loaders
// and epilogue are set up already. `depth` is the length of its own reduction in 16-bit elements.
template <typename P>
Status LaunchRaggedRows(P& product, const Groups& groups, int64_t depth, const Strips& strips,
                        UnusedRows unused, const Launcher& launcher) {
  product.strips = strips;
  if (product.sequels.steps)
    depth = RoundUp<int64_t>(depth, kBlockSize) + product.sequels.steps * kBlockSize;
  product.schedule = ProductSchedule::For(depth, strips.Tiles(), P::Math::kRowStep);

  product.work = static_cast<WorkList*>(launcher.scratch);
  TE_RETURN_IF_ERROR(
      ListProductWork(groups, product.schedule, unused, product.work, launcher.stream));
  return LaunchProduct(product, launcher);
}

}  // namespace te_jax::sm90
