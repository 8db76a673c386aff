#pragma once

#include "cc/base/grouped_gemm.h"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/math_16bit.cuh"
#include "cuda/sm90/partials.h"
#include "cuda/sm90/store_epilogue.cuh"

namespace te_jax::sm90 {

// Plans a weight gradient, multiplies, and adds up any partial tiles. `rows` loads the left
// operand and `columns` the right one.
template <typename Rows, typename Columns>
Status LaunchWeightGrad(const GroupedWeightGrad& problem, const Rows& rows, const Columns& columns,
                        const Launcher& launcher) {
  constexpr Split kSplit = Rows::kGathers ? Split::kRows : Split::kColumns;
  const Strips strips = Strips::Adjacent(problem.n);
  const WeightGradSchedule schedule{int32_t(problem.k), strips.Tiles()};
  auto* plan = static_cast<Plan*>(launcher.scratch);
  float* partials = static_cast<float*>(launcher.scratch) +
                    GroupedGemmScratchBytes(problem.groups.count) / sizeof(float);
  TE_RETURN_IF_ERROR(PlanWeightGrad(problem, schedule, plan, launcher.stream));
  TE_RETURN_IF_ERROR(WithElementType(problem.in_type, [&](auto element) {
    using T = decltype(element);
    Product<Math16Bit<T, kSplit>, WeightGradSchedule, Rows, Columns, StoreEpilogue<T, true>>
        product{rows, columns, {}, {}, schedule, strips, plan};
    TE_RETURN_IF_ERROR(product.epilogue.template Init<kSplit>(problem, partials));
    return LaunchProduct(product, launcher);
  }));
  if (!WeightGradMaySplit(problem.groups.rows, problem.k, problem.n)) return Status::Ok();
  return AddPartials(problem, schedule, plan, partials, launcher.stream);
}

}  // namespace te_jax::sm90
