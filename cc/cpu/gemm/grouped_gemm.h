#pragma once

#include "cc/base/gemm.h"
#include "cc/base/tasks.h"

namespace te_jax::cpu {

Tasks TasksFor(const GroupedGemm& problem);
Tasks TasksFor(const GroupedWeightGrad& problem);

// Slower, but a row's result has the same bits whatever the other rows are.
Tasks RowByRowTasksFor(const GroupedGemm& problem);

}  // namespace te_jax::cpu
