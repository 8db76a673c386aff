#pragma once

#include <cstdint>

namespace te_jax {

// Room for a V2 kernel's tile counter and its tables of four words a group.
constexpr int64_t GroupedGemmScratchBytes(int64_t groups) { return 16 * (groups + 16); }

constexpr int64_t WeightGradScratchBytes(int64_t groups) { return GroupedGemmScratchBytes(groups); }

}  // namespace te_jax
