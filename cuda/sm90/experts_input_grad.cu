#include "cc/base/elements.h"
#include "cuda/sm90/math_16bit.cuh"
#include "cuda/sm90/products.h"
#include "cuda/sm90/ragged_rows.cuh"
#include "cuda/sm90/store_epilogue.cuh"
#include "cuda/sm90/tma_loaders.cuh"

namespace te_jax::sm90 {

// The grouped GEMM's kernel, on a reduction that runs through the gate and then the up half.
Status Launch(const ExpertsInputGrad& problem, const Launcher& launcher) {
  constexpr Divided kDivided = Divided::kColumns;
  const GroupedGemm& p = problem.product;
  const int32_t steps = CeilDiv<int32_t>(p.k, kBlockSize);

  Chained<RowLoader<kDivided>> rows;
  Chained<ColumnLoader<Matrices<Major::K>>> columns;
  rows.first_steps = columns.first_steps = steps;
  TE_RETURN_IF_ERROR(rows.Init(p.lhs, p.groups.rows, p.k, 2 * p.k));
  TE_RETURN_IF_ERROR(
      rows.second.Init(ElementAt(p.lhs, p.in_type, p.k), p.groups.rows, p.k, 2 * p.k));
  TE_RETURN_IF_ERROR(columns.Init(p.rhs, p.groups.count, p.k, p.n));
  TE_RETURN_IF_ERROR(columns.second.Init(problem.up, p.groups.count, p.k, p.n));

  return WithElementType(p.in_type, [&](auto element) {
    using T = decltype(element);
    Product<Math16Bit<T, kDivided>, ProductSchedule, decltype(rows), decltype(columns),
            StoreEpilogue<T, false>>
        product{rows, columns};
    TE_RETURN_IF_ERROR(product.epilogue.template Init<kDivided>(p));
    return LaunchRaggedRows(product, p.groups, 2 * steps * kBlockSize, Strips::Adjacent(p.n),
                            UnusedRows::kZero, launcher);
  });
}

}  // namespace te_jax::sm90
