#pragma once

#include <cstdint>

#include "cc/base/ep.h"
#include "cc/ffi/handler.h"

namespace te_jax::ep {

Status DecodeCount(Count* count, Buffer expert_ids, Result loads, int32_t experts_per_rank);
inline constexpr Decoder kCount(DecodeCount, "experts_per_rank");

// `out` holds the Itinerary's results one after another, in the order of its fields. XLA would give
// each result of a tuple an empty call of its own on the collective stream.
Status DecodeItinerary(Itinerary* itinerary, Buffer expert_ids, Buffer own_loads, Buffer loads,
                       Buffer rank, Result out, int32_t experts_per_rank, int32_t capacity,
                       bool strided);
inline constexpr Decoder kItinerary(DecodeItinerary, "experts_per_rank", "capacity", "strided");

// `sources` and `into` may be absent. `into` must alias `out`.
Status DecodePack(Pack* pack, Buffer in, Buffer sources, Buffer targets, Buffer into, Result out);
inline constexpr Decoder kPack(DecodePack);

}  // namespace te_jax::ep
