#include "cc/ffi/ep/decode.h"
#include "cc/ffi/permute/decode.h"
#include "cuda/ep/ep.h"
#include "cuda/permute/permute.h"

namespace te_jax::ep {

TE_CUDA_HANDLER(te_ep_count_v2, kCount.Then(Launch));
TE_CUDA_HANDLER(te_ep_plan_v2, kItinerary.Then(Launch));
TE_CUDA_HANDLER(te_ep_pack_v2, kPack.Then(Launch));
// Unpacking is the layer's sum over slots, under a name of its own.
TE_CUDA_HANDLER(te_ep_unpack_v2, permute::kSumSlots.Then(permute::Launch));

}  // namespace te_jax::ep
