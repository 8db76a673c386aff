#pragma once

#include <cstdint>
#include <string_view>

#include "cc/base/route.h"
#include "cc/ffi/handler.h"

namespace te_jax::router {

Status DecodeRoute(Route* route, Buffer logits, Buffer bias, Buffer mask, Result expert_ids,
                   Result weights, Result counts, Result probabilities, Result squared_lse,
                   Result scratch, std::string_view score, bool normalize, float scale,
                   int32_t num_groups, int32_t top_groups, int32_t top_per_group);
inline constexpr Decoder kRoute(DecodeRoute, "score", "normalize", "scale", "num_groups",
                                "top_groups", "top_per_group");

}  // namespace te_jax::router
