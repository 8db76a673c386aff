#pragma once

#include "cc/base/routing.h"
#include "cc/base/tasks.h"

namespace te_jax::routing {

cpu::Tasks Split(const Route& route);
cpu::Tasks Split(const SortSlots& sort);
cpu::Tasks Split(const GatherRows& gather);
cpu::Tasks Split(const SumSlots& sum);
cpu::Tasks Split(const SlotDots& dots);

}  // namespace te_jax::routing
