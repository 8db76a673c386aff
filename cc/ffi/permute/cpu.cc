#include "cc/cpu/permute/permute.h"
#include "cc/ffi/permute/decode.h"

namespace te_jax::permute {

TE_CPU_HANDLER(te_sort_slots_cpu, kSortSlots.Then(TasksFor));
TE_CPU_HANDLER(te_gather_rows_cpu, kGatherRows.Then(TasksFor));
TE_CPU_HANDLER(te_sum_slots_cpu, kSumSlots.Then(TasksFor));
TE_CPU_HANDLER(te_slot_dots_cpu, kSlotDots.Then(TasksFor));

}  // namespace te_jax::permute
