#include "cc/cpu/ep/ep.h"
#include "cc/cpu/routing/routing.h"
#include "cc/ffi/ep/buffers.h"
#include "cc/ffi/routing/cpu_handler.h"

namespace te_jax::ep {

using routing::Split;

TE_REGISTER_CPU(te_ep_count_cpu, Count);
TE_REGISTER_CPU(te_ep_plan_cpu, Plan);
TE_REGISTER_CPU(te_ep_pack_cpu, Pack);
TE_REGISTER_CPU(te_ep_unpack_cpu, SumSlots);

}  // namespace te_jax::ep
