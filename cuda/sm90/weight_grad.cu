
#include "cuda/sm90/grouped_gemm.h"
#include "cuda/sm90/tma_loaders.cuh"
#include "cuda/sm90/weight_grad.cuh"

namespace te_jax::sm90 {

Status Launch(const GroupedWeightGrad& problem, void* scratch, int sm_margin, cudaStream_t stream) {
  TransposedRowLoader rows;
  ColumnLoader<ReducedRows> columns;
  TE_RETURN_IF_ERROR(rows.Init(problem.lhs, problem.groups.rows, problem.k));
  TE_RETURN_IF_ERROR(columns.Init(problem.rhs, problem.groups.rows, problem.n));
  return LaunchWeightGrad(problem, rows, columns, {scratch, sm_margin, stream});
}

}  // namespace te_jax::sm90
