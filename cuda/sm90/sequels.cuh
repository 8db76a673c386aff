#pragma once

#include <cstdint>

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tma_loaders.cuh"

namespace te_jax::sm90 {

// Up to kMost further pairs of operands, with which a product's reduction goes on: the up half of
// a separate gate, or LoRA's factors. Each has descriptors of its own, so its last step ends in
// zeros and not in another's elements.
template <Divided kDivided, typename Columns, int kMost>
struct Sequels {
  struct Pair {
    RowLoader<kDivided> rows;
    Columns columns;
    int32_t first_step;
  };

  Pair pairs[kMost];
  int32_t count;
  int32_t steps;  // Of them all.

  // Makes room for a pair of `depth` elements, after a product's own `own_depth`.
  Pair& Add(int64_t own_depth, int64_t depth) {
    Pair& pair = pairs[count++];
    pair.first_step = CeilDiv<int32_t>(own_depth, kBlockSize) + steps;
    steps += CeilDiv<int32_t>(depth, kBlockSize);
    return pair;
  }

  // Starts the step on its way, if it is one of theirs.
  __device__ __forceinline__ bool Load(const Share& share, const Strips& strips, int step,
                                       Block* blocks, Barrier& full) const {
    if (count == 0 || step < pairs[0].first_step) return false;
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMost; ++i) index += i < count && step >= pairs[i].first_step;
    const Pair& pair = pairs[index];
    full.arrive_and_expect_tx(Columns::template Bytes<kDivided>(share, strips) +
                              pair.rows.Bytes(share));
    pair.columns.template Load<kDivided>(share, strips, step - pair.first_step, blocks, full);
    pair.rows.Load(share, step - pair.first_step, blocks + Geometry<kDivided>::kStrips, full);
    return true;
  }
};

}  // namespace te_jax::sm90
