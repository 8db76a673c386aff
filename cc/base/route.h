#pragma once

#include <cstdint>

namespace te_jax {

inline constexpr int32_t kRouteScratchRows = 3;

// Chooses and weighs k of E experts for each of T tokens. Tokens are dealt to S shares in turn, and
// each share writes sums of its own, so that no order of floating-point additions is left to
// chance.
struct Route {
  const float* logits;   // [T, E]
  const float* bias;     // [E], or null
  const bool* mask;      // [T], or null
  int32_t* expert_ids;   // [T, k]
  float* weights;        // [T, k]
  int32_t* counts;       // [S, E]
  float* probabilities;  // [S, E]
  float* squared_lse;    // [S]
  uint32_t* scratch;     // [S, kRouteScratchRows, E]
  int32_t tokens;
  int32_t num_experts;
  int32_t top_k;
  int32_t shares;
  int32_t num_groups;
  int32_t top_groups;
  int32_t top_per_group;
  float scale;
  int32_t score;  // A row of router::Scores.
  bool normalize;
};

}  // namespace te_jax
