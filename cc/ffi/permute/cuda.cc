#include "cc/ffi/permute/decode.h"
#include "cuda/permute/permute.h"

namespace te_jax::permute {

TE_CUDA_HANDLER(te_sort_slots_v2, kSortSlots.Then(Launch));
TE_CUDA_HANDLER(te_gather_rows_v2, kGatherRows.Then(Launch));
TE_CUDA_HANDLER(te_sum_slots_v2, kSumSlots.Then(Launch));
TE_CUDA_HANDLER(te_slot_dots_v2, kSlotDots.Then(Launch));

}  // namespace te_jax::permute
