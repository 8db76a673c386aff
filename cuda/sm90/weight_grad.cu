#include "cuda/sm90/products.h"
#include "cuda/sm90/tma_loaders.cuh"
#include "cuda/sm90/weight_grad.cuh"

namespace te_jax::sm90 {

Status Launch(const GroupedWeightGrad& problem, const Launcher& launcher) {
  TransposedRowLoader rows;
  ColumnLoader<ReducedRows> columns;
  TE_RETURN_IF_ERROR(rows.Init(problem.lhs, problem.groups.rows, problem.k));
  TE_RETURN_IF_ERROR(columns.Init(problem.rhs, problem.groups.rows, problem.n));
  return LaunchWeightGrad(problem, rows, columns, launcher);
}

}  // namespace te_jax::sm90
