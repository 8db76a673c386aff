#include "cc/cpu/ep/ep.h"
#include "cc/cpu/permute/permute.h"
#include "cc/ffi/ep/decode.h"
#include "cc/ffi/permute/decode.h"

namespace te_jax::ep {

TE_CPU_HANDLER(te_ep_count_cpu, kCount.Then(TasksFor));
TE_CPU_HANDLER(te_ep_plan_cpu, kItinerary.Then(TasksFor));
TE_CPU_HANDLER(te_ep_pack_cpu, kPack.Then(TasksFor));
// Unpacking is the layer's sum over slots, under a name of its own.
TE_CPU_HANDLER(te_ep_unpack_cpu, permute::kSumSlots.Then(permute::TasksFor));

}  // namespace te_jax::ep
