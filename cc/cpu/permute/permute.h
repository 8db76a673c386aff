#pragma once

#include "cc/base/permute.h"
#include "cc/base/tasks.h"

namespace te_jax::permute {

cpu::Tasks TasksFor(const SortSlots& sort);
cpu::Tasks TasksFor(const GatherRows& gather);
cpu::Tasks TasksFor(const SumSlots& sum);
cpu::Tasks TasksFor(const SlotDots& dots);

}  // namespace te_jax::permute
