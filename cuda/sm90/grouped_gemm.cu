#include "cuda/sm90/math_16bit.cuh"
#include "cuda/sm90/products.h"
#include "cuda/sm90/ragged_rows.cuh"
#include "cuda/sm90/store_epilogue.cuh"
#include "cuda/sm90/tma_loaders.cuh"

namespace te_jax::sm90 {
namespace {

template <typename T, Major kMatrixMajor>
Status LaunchAs(const GroupedGemm& problem, const Launcher& launcher) {
  constexpr Divided kDivided = Divided::kColumns;
  Product<Math16Bit<T, kDivided>, ProductSchedule, RowLoader<kDivided>,
          ColumnLoader<Matrices<kMatrixMajor>>, StoreEpilogue<T, false>>
      product{};
  TE_RETURN_IF_ERROR(product.rows.Init(problem.lhs, problem.groups.rows, problem.k, problem.k));
  TE_RETURN_IF_ERROR(product.columns.Init(problem.rhs, problem.groups.count, problem.k, problem.n));
  TE_RETURN_IF_ERROR(product.epilogue.template Init<kDivided>(problem));
  return LaunchRaggedRows(product, problem.groups, problem.k, Strips::Adjacent(problem.n),
                          UnusedRows::kZero, launcher);
}

}  // namespace

Status Launch(const GroupedGemm& problem, const Launcher& launcher) {
  return WithElementType(problem.in_type, [&](auto element) {
    using T = decltype(element);
    const auto launch = problem.transpose_rhs ? LaunchAs<T, Major::K> : LaunchAs<T, Major::MN>;
    return launch(problem, launcher);
  });
}

}  // namespace te_jax::sm90
