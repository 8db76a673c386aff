#include "cc/base/elements.h"
#include "cuda/sm90/math_16bit.cuh"
#include "cuda/sm90/products.h"
#include "cuda/sm90/ragged_rows.cuh"
#include "cuda/sm90/sequels.cuh"
#include "cuda/sm90/store_epilogue.cuh"
#include "cuda/sm90/tma_loaders.cuh"

namespace te_jax::sm90 {
namespace {

template <typename T, Major kMatrixMajor>
Status LaunchAs(const ExpertsProduct& problem, const Launcher& launcher) {
  constexpr Divided kDivided = Divided::kColumns;
  using Columns = ColumnLoader<Matrices<kMatrixMajor>>;
  const GroupedGemm& p = problem.product;
  Product<Math16Bit<T, kDivided>, ProductSchedule, RowLoader<kDivided>, Columns,
          StoreEpilogue<T, false>, Sequels<kDivided, Columns, 2>>
      product{};
  const auto init = [&](auto& pair, const void* rows, const void* matrices, int64_t k,
                        int64_t stride) {
    TE_RETURN_IF_ERROR(pair.rows.Init(rows, p.groups.rows, k, stride));
    return pair.columns.Init(matrices, p.groups.count, k, p.n);
  };
  TE_RETURN_IF_ERROR(init(product, p.lhs, p.rhs, p.k, problem.up ? 2 * p.k : p.k));
  if (problem.up) {
    const void* rows = ElementAt(p.lhs, p.in_type, p.k);
    TE_RETURN_IF_ERROR(init(product.sequels.Add(p.k, p.k), rows, problem.up, p.k, 2 * p.k));
  }
  if (const auto& [rows, matrices, rank] = problem.update; rows) {
    TE_RETURN_IF_ERROR(init(product.sequels.Add(p.k, rank), rows, matrices.gate, rank, rank));
  }
  TE_RETURN_IF_ERROR(product.epilogue.template Init<kDivided>(p));
  return LaunchRaggedRows(product, p.groups, p.k, Strips::Adjacent(p.n), UnusedRows::kZero,
                          launcher);
}

}  // namespace

Status Launch(const ExpertsProduct& problem, const Launcher& launcher) {
  return WithElementType(problem.product.in_type, [&](auto element) {
    using T = decltype(element);
    const auto launch =
        problem.product.transpose_rhs ? LaunchAs<T, Major::K> : LaunchAs<T, Major::MN>;
    return launch(problem, launcher);
  });
}

Status Launch(const GroupedGemm& problem, const Launcher& launcher) {
  return Launch(ExpertsProduct{problem}, launcher);
}

}  // namespace te_jax::sm90
