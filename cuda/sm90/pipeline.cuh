#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/arch/barrier.h>

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "cuda/common/warp.cuh"
#include "cuda/schedule/schedule.h"

// The shared memory of a block, and the rings through which its warps hand work to each other.
namespace te_jax::sm90 {

inline constexpr int kClusterSize = 2;

// Two warpgroups, each with half of the block's share.
inline constexpr int kMathWarps = 8;

// Tells the compiler that every lane holds the same value, so that it can branch on it freely.
__device__ __forceinline__ int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Eight 16-bit elements: the unit of the swizzle and of every copy.
using Vector = uint4;
inline constexpr int kVectorSize = 8;
inline constexpr int kSwizzleBytes = 128;

// 64 rows of 64 elements.
struct alignas(1024) Block {
  Vector rows[kBlockSize][kSwizzleBytes / sizeof(Vector)];
};

// Spreads eight rows' accesses to one column over all banks. It is also TMA's 128-byte swizzle.
__device__ __forceinline__ int Swizzle(int row, int vector) { return vector ^ (row & 7); }

using Barrier = cutlass::arch::ClusterTransactionBarrier;

__device__ __forceinline__ void Wait(const Barrier& barrier, uint32_t phase) {
#ifdef NDEBUG
  barrier.wait(phase);
#else
  // In debug builds a protocol mistake fails the launch within seconds, and does not hang the GPU.
  for (const int64_t start = clock64(); !barrier.try_wait(phase);) {
    if (clock64() - start > int64_t{1} << 32) __trap();
  }
#endif
}

// A ring of slots. Each side counts the slots it has used, and that count is its position.
template <uint32_t kSlots>
struct Ring {
  Barrier full[kSlots];
  Barrier empty[kSlots];

  __device__ void Init(int fillers, int drainers) const {
    for (uint32_t slot = 0; slot < kSlots; ++slot) {
      full[slot].init(fillers);
      empty[slot].init(drainers);
    }
  }

  __device__ static uint32_t Index(uint32_t position) { return position % kSlots; }
  __device__ Barrier& Full(uint32_t position) { return full[Index(position)]; }
  __device__ Barrier& Empty(uint32_t position) { return empty[Index(position)]; }
  __device__ void WaitFull(uint32_t position) { Wait(Full(position), Lap(position)); }
  __device__ void WaitEmpty(uint32_t position) { Wait(Empty(position), Lap(position) ^ 1); }
  // The vote shows ptxas that the lanes stay together, without which it uses no uniform registers.
  __device__ void WaitEmptyAsOne(uint32_t position) {
    while (!__all_sync(kAllLanes, Empty(position).try_wait(Lap(position) ^ 1))) continue;
  }
  __device__ bool IsEmpty(uint32_t position) {
    return __all_sync(kAllLanes, Empty(position).test_wait(Lap(position) ^ 1));
  }

 private:
  __device__ static uint32_t Lap(uint32_t position) { return position / kSlots % 2; }
};

// The shape of a block's part of a tile, with columns in strips of 64.
template <Divided kDivided>
struct Geometry {
  static constexpr int kStripsPerWarpgroup = kDivided == Divided::kColumns ? 1 : 2;
  static constexpr int kStrips = 2 * kStripsPerWarpgroup;
  static constexpr int kMaxHeight = kTileSize / kStripsPerWarpgroup;

  // The result leaves in up to four chunks of whole rows.
  static constexpr int kChunkRows = kMaxHeight / 4;

  // The tile's strip that is the block's first.
  __device__ static int FirstStrip(const Share& share) {
    return kDivided == Divided::kColumns ? kStrips * share.rank : 0;
  }
  __device__ static int Chunks(const Share& share) { return CeilDiv(share.rows.size, kChunkRows); }
};

// One step of the reduction: the strips of the columns' operand, then the rows' operand.
struct Stage {
  Block blocks[6];
};

// Some rows of the result, strip after strip, swizzled as TMA stores them.
struct alignas(1024) Chunk {
  Vector rows[128][kSwizzleBytes / sizeof(Vector)];
};

// How a chunk holds elements of type Out: in boxes of 128 bytes by kRows rows, side by side. Floats
// take twice as many chunks as 16-bit elements do.
template <Divided kDivided, typename Out>
struct ChunkShape {
  static constexpr int kBoxColumns = kSwizzleBytes / sizeof(Out);
  static constexpr int kBoxes = Geometry<kDivided>::kStrips * kBlockSize / kBoxColumns;
  static constexpr int kRows = sizeof(Chunk) / kSwizzleBytes / kBoxes;
  static constexpr int kChunks = Geometry<kDivided>::kMaxHeight / kRows;
};

// Starts bringing a multiple of 16 bytes into L2. All lanes pass the same.
__device__ __forceinline__ void PrefetchIntoL2(const void* data, uint32_t bytes) {
  if (!cute::elect_one_sync()) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
}

// Called by each math warp. Both blocks' loaders write into a stage, so both must hear.
__device__ __forceinline__ void ReleaseInCluster(const Barrier& empty) {
  empty.arrive(/*cta_id=*/Lane(), Lane() < kClusterSize);
}

template <int kStages, int kChunkSlots>
struct SharedMemory {
  static constexpr int kTileSlots = 4;

  Stage stage_slots[kStages];
  Chunk chunk_slots[kChunkSlots];
  Tile tile_slots[kTileSlots];
  Ring<kStages> stages;      // From the loaders to the math warps.
  Ring<kChunkSlots> chunks;  // From the math warps to the epilogue.
  Ring<kTileSlots> tiles;    // From the cluster's scheduler to every other warp.
  Barrier tile_wanted;       // From the first block's loader to the scheduler.

  __device__ Stage& StageAt(uint32_t position) { return stage_slots[stages.Index(position)]; }
  __device__ Chunk& ChunkAt(uint32_t position) { return chunk_slots[chunks.Index(position)]; }
  __device__ Tile& TileAt(uint32_t position) { return tile_slots[tiles.Index(position)]; }

  __device__ void ReleaseStage(uint32_t position) { ReleaseInCluster(stages.Empty(position)); }
};

// Arrives once for the warp, after all its lanes' accesses.
__device__ __forceinline__ void ArriveForWarp(const Barrier& barrier) {
  __syncwarp();
  if (Lane() == 0) barrier.arrive();
}

// Arrives once the thread's cp.async copies so far have landed.
__device__ __forceinline__ void ArriveAfterCopies(const Barrier& barrier) {
  cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<const uint64_t*>(&barrier));
}

// The epilogue's end of the chunk ring.
template <typename Math>
class ChunkReceiver {
 public:
  static constexpr Divided kDivided = Math::kDivided;
  using G = Geometry<kDivided>;

  __device__ explicit ChunkReceiver(typename Math::Shared& shared) : shared_(shared) {}

  __device__ void Acquire() { shared_.chunks.WaitFull(position_); }
  __device__ void Release() { ArriveForWarp(shared_.chunks.Empty(position_++)); }

  __device__ Vector* Strip(int strip) const {
    return shared_.ChunkAt(position_).rows[strip * G::kChunkRows];
  }

  __device__ Vector Read(int row, int vector) const {
    const Chunk& chunk = shared_.ChunkAt(position_);
    return chunk.rows[vector / 8 * G::kChunkRows + row][Swizzle(row, vector % 8)];
  }

 private:
  typename Math::Shared& shared_;
  uint32_t position_ = 0;
};

}  // namespace te_jax::sm90
