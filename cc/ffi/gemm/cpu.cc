#include "cc/cpu/gemm/grouped_gemm.h"
#include "cc/ffi/gemm/decode.h"

namespace te_jax::gemm {

TE_CPU_HANDLER(te_grouped_gemm_cpu, kGroupedGemm.Then(cpu::TasksFor));
TE_CPU_HANDLER(te_grouped_gemm_row_by_row, kGroupedGemm.Then(cpu::RowByRowTasksFor));
TE_CPU_HANDLER(te_grouped_weight_grad_cpu, kWeightGrad.Then(cpu::TasksFor));

}  // namespace te_jax::gemm
