#include "cc/cpu/routing/routing.h"
#include "cc/ffi/routing/buffers.h"
#include "cc/ffi/routing/cpu_handler.h"

namespace te_jax::routing {

TE_REGISTER_CPU(te_route_cpu, Route);
TE_REGISTER_CPU(te_sort_slots_cpu, SortSlots);
TE_REGISTER_CPU(te_gather_rows_cpu, GatherRows);
TE_REGISTER_CPU(te_sum_slots_cpu, SumSlots);
TE_REGISTER_CPU(te_slot_dots_cpu, SlotDots);

}  // namespace te_jax::routing
