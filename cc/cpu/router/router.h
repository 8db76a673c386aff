#pragma once

#include "cc/base/route.h"
#include "cc/base/tasks.h"

namespace te_jax::router {

cpu::Tasks TasksFor(const Route& route);

}  // namespace te_jax::router
