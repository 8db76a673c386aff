#pragma once

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/work_list.h"

namespace te_jax::sm90 {

// Writes `tile` into a slot of the cluster's block `rank`, and completes its barrier.
__device__ __forceinline__ void SendTile(const Tile& tile, Tile& slot, Barrier& full, int rank) {
  const auto remote = [rank](const void* local) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank);
  };
  const auto send = [&](int offset, int32_t a, int32_t b, int32_t c, int32_t d) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(remote(&slot) + offset),
        "r"(a), "r"(b), "r"(c), "r"(d), "r"(remote(&full))
        : "memory");
  };
  static_assert(sizeof(Tile) == 32);
  full.arrive_and_expect_tx(sizeof(Tile), rank);
  send(0, tile.group, tile.rows.begin, tile.rows.size, tile.column);
  send(16, tile.reduction.begin, tile.reduction.size, tile.partial, 0);
}

// The warp that draws a cluster's tiles. Drawing from a counter evens out tiles of different
// lengths, and a cluster that another stream keeps off the GPU holds none back.
template <typename Schedule, typename Shared>
__device__ void RunScheduler(const Schedule& schedule, WorkList* work, Shared& shared) {
  // The warp holds a window of 32 spans. Items only grow, so the window only moves on.
  const Span* own = work->spans() + Lane();
  Span span = *own;
  for (uint32_t position = 0;; ++position) {
    const int32_t item = Uniform(Lane() == 0 ? atomicAdd(&work->next_item, 1) : 0);
    uint32_t later;
    while (!(later = __ballot_sync(kAllLanes, item < span.end_item))) span = *(own += kWarpSize);

    const bool holds_item = Lane() == __ffs(later) - 1;
    shared.tiles.WaitEmpty(position);
    __syncwarp();
    if (holds_item) {
      const Tile tile =
          span.items ? schedule.TileOf(span, item - (span.end_item - span.items)) : Tile{};
      for (int rank = 0; rank < kClusterSize; ++rank) {
        SendTile(tile, shared.TileAt(position), shared.tiles.Full(position), rank);
      }
    }
    if (__any_sync(kAllLanes, holds_item && !span.items)) return;
    Wait(shared.tile_wanted, position % 2);
  }
}

// Calls `work` with this block's share of each tile, until none is left. Whole warps call this.
template <typename Math, typename Work>
__device__ __forceinline__ void ForEachTile(typename Math::Shared& shared, Work work) {
  const int rank = cute::block_rank_in_cluster();
  for (uint32_t position = 0;; ++position) {
    shared.tiles.WaitFull(position);
    const Tile sent = shared.TileAt(position);
    const Tile tile{Uniform(sent.group),
                    {Uniform(sent.rows.begin), Uniform(sent.rows.size)},
                    Uniform(sent.column),
                    {Uniform(sent.reduction.begin), Uniform(sent.reduction.size)},
                    Uniform(sent.partial)};
    if (tile.rows.size == 0) return;
    __syncwarp();
    shared.tiles.Empty(position).arrive(/*cta_id=*/0, Lane() == 0);
    work(ShareOf(tile, Math::kDivided, Math::kHeightStep, rank));
    __syncwarp();
  }
}

}  // namespace te_jax::sm90
