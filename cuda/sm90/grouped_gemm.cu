#include "cuda/sm90/elements.cuh"
#include "cuda/sm90/grouped_gemm.h"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/store_epilogue.cuh"
#include "cuda/sm90/tma_loaders.cuh"
#include "cuda/sm90/tune.h"

namespace te_jax::sm90 {
namespace {

template <typename T, Major kWeightsMajor>
Status LaunchAs(const GroupedGemm& problem, Plan* plan, int sm_margin, cudaStream_t stream) {
  Product<T, ProductSchedule, RowLoader, ColumnLoader<Weights<kWeightsMajor>>,
          StoreEpilogue<T, false>>
      product{};
  const Groups& groups = problem.groups;
  TE_RETURN_IF_ERROR(product.rows.Init(problem.lhs, groups.rows, problem.k));
  TE_RETURN_IF_ERROR(product.columns.Init(problem.rhs, groups.count, problem.k, problem.n));
  product.rows.cache_hint = Hint("TUNE_ROWS");
  product.columns.cache_hint = Hint("TUNE_COLUMNS");
  TE_RETURN_IF_ERROR(product.epilogue.template Init<product.kSplit>(problem.out, problem.out_type,
                                                                    groups.rows, problem.n));
  product.epilogue.bias = problem.bias;

  product.strips = Strips::Adjacent(problem.n);
  product.schedule = ProductSchedule::For(problem.k, product.strips.Tiles());
  product.schedule.band = Tune("TUNE_BAND", product.schedule.band);
  product.plan = plan;
  TE_RETURN_IF_ERROR(PlanProduct(groups, product.schedule, UnusedRows::kZero, plan, stream));
  return LaunchProduct(product, sm_margin, stream);
}

}  // namespace

Status Launch(const GroupedGemm& problem, void* scratch, int sm_margin, cudaStream_t stream) {
  return WithElementType(problem.in_type, [&](auto element) {
    using T = decltype(element);
    const auto launch = problem.transpose_rhs ? LaunchAs<T, Major::K> : LaunchAs<T, Major::MN>;
    return launch(problem, static_cast<Plan*>(scratch), sm_margin, stream);
  });
}

}  // namespace te_jax::sm90
