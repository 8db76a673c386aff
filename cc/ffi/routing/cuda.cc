#include "cc/ffi/routing/buffers.h"
#include "cc/ffi/routing/cuda_handler.h"
#include "cuda/routing/routing.h"

namespace te_jax::routing {

TE_REGISTER_CUDA(te_route_v2, Route);
TE_REGISTER_CUDA(te_sort_slots_v2, SortSlots);
TE_REGISTER_CUDA(te_gather_rows_v2, GatherRows);
TE_REGISTER_CUDA(te_sum_slots_v2, SumSlots);
TE_REGISTER_CUDA(te_slot_dots_v2, SlotDots);

}  // namespace te_jax::routing
