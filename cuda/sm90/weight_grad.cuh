#pragma once

#include "cc/base/grouped_gemm.h"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/partials.h"
#include "cuda/sm90/store_epilogue.cuh"
#include "cuda/sm90/tune.h"

namespace te_jax::sm90 {

// Plans a weight gradient, multiplies, and adds up any partial tiles. `rows` loads the left
// operand and `columns` the right one.
template <typename T, typename Rows, typename Columns>
Status LaunchWeightGrad(const GroupedWeightGrad& problem, const Rows& rows, const Columns& columns,
                        void* scratch, int sm_margin, cudaStream_t stream) {
  Product<T, WeightGradSchedule, Rows, Columns, StoreEpilogue<T, true>> product{rows, columns};
  float* partials =
      static_cast<float*>(scratch) + GroupedGemmScratchBytes(problem.groups.count) / sizeof(float);
  TE_RETURN_IF_ERROR(product.epilogue.template Init<product.kSplit>(
      problem.out, problem.out_type, problem.groups.count * problem.k, problem.n));
  product.epilogue.group_rows = problem.k;
  product.epilogue.accumulate = problem.accumulate;
  product.epilogue.partials = partials;

  product.strips = Strips::Adjacent(problem.n);
  product.schedule = {int32_t(problem.k), product.strips.Tiles(), Tune("TUNE_BAND", 8)};
  product.plan = static_cast<Plan*>(scratch);
  TE_RETURN_IF_ERROR(PlanWeightGrad(problem, product.schedule, product.plan, stream));
  TE_RETURN_IF_ERROR(LaunchProduct(product, sm_margin, stream));
  if (!WeightGradMaySplit(problem.groups.rows, problem.k, problem.n)) return Status::Ok();
  return AddPartials(problem, product.schedule, product.plan, partials, stream);
}

}  // namespace te_jax::sm90
