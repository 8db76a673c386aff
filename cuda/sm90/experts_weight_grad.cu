#include "cuda/sm90/gather_loaders.cuh"
#include "cuda/sm90/products.h"
#include "cuda/sm90/tma_loaders.cuh"
#include "cuda/sm90/weight_grad.cuh"

namespace te_jax::sm90 {

Status Launch(const ExpertsWeightGrad& problem, const Launcher& launcher) {
  const GroupedWeightGrad& product = problem.product;
  GatheredReduction tokens;
  if (problem.gather_lhs) {
    ColumnLoader<ReducedRows> columns;
    tokens.Init(product.lhs, product.k, problem.row_slots);
    const int results = problem.out_up ? 2 : 1;
    TE_RETURN_IF_ERROR(columns.Init(product.rhs, product.groups.rows, results * product.n));
    // One launch makes both results: a second would gather every token again.
    return results == 2 ? LaunchWeightGrad<2>(product, tokens, columns, launcher, problem.out_up)
                        : LaunchWeightGrad(product, tokens, columns, launcher);
  }
  TransposedRowLoader rows;
  tokens.Init(product.rhs, product.n, problem.row_slots);
  TE_RETURN_IF_ERROR(rows.Init(product.lhs, product.groups.rows, product.k));
  return LaunchWeightGrad(product, rows, tokens, launcher);
}

}  // namespace te_jax::sm90
