#pragma once

#include "cc/base/grouped_gemm.h"
#include "cc/base/tasks.h"

namespace te_jax::cpu {

Tasks Split(const GroupedGemm& problem);
Tasks Split(const GroupedWeightGrad& problem);

}  // namespace te_jax::cpu
