#include "cuda/sm90/grouped_gemm.h"
#include "cuda/sm90/math_16bit.cuh"
#include "cuda/sm90/ragged_rows.cuh"
#include "cuda/sm90/store_epilogue.cuh"
#include "cuda/sm90/tma_loaders.cuh"

namespace te_jax::sm90 {
namespace {

template <typename T, Major kWeightsMajor>
Status LaunchAs(const GroupedGemm& problem, const Launcher& launcher) {
  constexpr Split kSplit = Split::kColumns;
  Product<Math16Bit<T, kSplit>, ProductSchedule, RowLoader<kSplit>,
          ColumnLoader<Weights<kWeightsMajor>>, StoreEpilogue<T, false>>
      product{};
  TE_RETURN_IF_ERROR(product.rows.Init(problem.lhs, problem.groups.rows, problem.k));
  TE_RETURN_IF_ERROR(product.epilogue.template Init<kSplit>(problem));
  return LaunchRaggedRows(product, problem.groups, problem.rhs, problem.k,
                          Strips::Adjacent(problem.n), UnusedRows::kZero, launcher);
}

}  // namespace

Status Launch(const GroupedGemm& problem, void* scratch, int sm_margin, cudaStream_t stream) {
  return WithElementType(problem.in_type, [&](auto element) {
    using T = decltype(element);
    const auto launch = problem.transpose_rhs ? LaunchAs<T, Major::K> : LaunchAs<T, Major::MN>;
    return launch(problem, {scratch, sm_margin, stream});
  });
}

}  // namespace te_jax::sm90
