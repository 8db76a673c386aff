#pragma once

#include "cc/base/gemm.h"
#include "cc/base/tasks.h"

namespace te_jax::cpu {

Tasks TasksFor(const GroupedGemm& problem);
Tasks TasksFor(const GroupedWeightGrad& problem);

}  // namespace te_jax::cpu
