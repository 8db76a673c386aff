#include "cc/cpu/router/router.h"
#include "cc/ffi/router/decode.h"

namespace te_jax::router {

TE_CPU_HANDLER(te_route_cpu, kRoute.Then(TasksFor));

}  // namespace te_jax::router
