#pragma once

#include "cc/base/ep.h"
#include "cc/base/tasks.h"

namespace te_jax::ep {

cpu::Tasks TasksFor(const Count& count);
cpu::Tasks TasksFor(const Itinerary& itinerary);
cpu::Tasks TasksFor(const Pack& pack);

}  // namespace te_jax::ep
