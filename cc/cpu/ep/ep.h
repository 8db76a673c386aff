#pragma once

#include "cc/base/ep.h"
#include "cc/base/tasks.h"

namespace te_jax::ep {

cpu::Tasks Split(const Count& count);
cpu::Tasks Split(const Plan& plan);
cpu::Tasks Split(const Pack& pack);

}  // namespace te_jax::ep
