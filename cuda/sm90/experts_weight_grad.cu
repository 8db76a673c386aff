
#include "cuda/sm90/experts.h"
#include "cuda/sm90/gather_loaders.cuh"
#include "cuda/sm90/tma_loaders.cuh"
#include "cuda/sm90/weight_grad.cuh"

namespace te_jax::sm90 {

Status Launch(const ExpertsWeightGrad& problem, void* scratch, int sm_margin, cudaStream_t stream) {
  const GroupedWeightGrad& product = problem.product;
  const Launcher launcher{scratch, sm_margin, stream};
  GatheredReduction tokens;
  if (problem.gather_lhs) {
    ColumnLoader<ReducedRows> columns;
    tokens.Init(product.lhs, product.k, problem.row_slots);
    TE_RETURN_IF_ERROR(columns.Init(product.rhs, product.groups.rows, product.n));
    return LaunchWeightGrad(product, tokens, columns, launcher);
  }
  TransposedRowLoader rows;
  tokens.Init(product.rhs, product.n, problem.row_slots);
  TE_RETURN_IF_ERROR(rows.Init(product.lhs, product.groups.rows, product.k));
  return LaunchWeightGrad(product, rows, tokens, launcher);
}

}  // namespace te_jax::sm90
