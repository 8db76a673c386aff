#include "cc/ffi/ep/buffers.h"
#include "cc/ffi/routing/cuda_handler.h"
#include "cuda/ep/ep.h"
#include "cuda/routing/routing.h"

namespace te_jax::ep {

using routing::Launch;

TE_REGISTER_CUDA(te_ep_count_v2, Count);
TE_REGISTER_CUDA(te_ep_plan_v2, Plan);
TE_REGISTER_CUDA(te_ep_pack_v2, Pack);
TE_REGISTER_CUDA(te_ep_unpack_v2, SumSlots);

}  // namespace te_jax::ep
