#include "cc/ffi/router/decode.h"
#include "cuda/router/router.h"

namespace te_jax::router {

TE_CUDA_HANDLER(te_route_v2, kRoute.Then(Launch));

}  // namespace te_jax::router
