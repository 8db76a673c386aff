#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cc/base/constant.h"
#include "cc/base/serving/row_tiles.h"
#include "cuda/serving/product.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

// What the streaming kernel's warps share: the shape of a block, its work, and its ring of stages.
namespace te_jax::serving {

using sm90::Barrier, sm90::Block, sm90::Major, sm90::Operand, sm90::Swizzle, sm90::Uniform;
using sm90::kVectorSize, sm90::Vector;

inline constexpr int kWarpgroupWarps = kWarpgroupSize / kWarpSize;

// The most rows of a tile, and what follows from that.
template <int kRows_>
struct Shape {
  static constexpr int kRows = kRows_;
  static constexpr bool kIsTall = kRows == kTallTile;
  // Persistent blocks have an SM each, and as many warpgroups as its registers allow.
  static constexpr bool kIsPersistent = kRows >= kHighTile;
  static constexpr int kWarpgroups = kIsTall ? 2 : kIsPersistent ? 3 : 1;
  static constexpr int kMathWarps = kWarpgroups * kWarpgroupWarps;
  // Whether the loaders give registers to the math warps, for which they must be a whole warpgroup.
  static constexpr bool kMovesRegisters = kRows != kShortTile;
  static constexpr int kRowWarps = kMovesRegisters ? 2 : 1;
  static constexpr int kThreads =
      (kMathWarps + (kMovesRegisters ? kWarpgroupWarps : 2)) * kWarpSize;
  static constexpr int kLoaderRegisters = kIsTall ? 72 : kIsPersistent ? 56 : 48;

  static constexpr int MathRegisters(int blocks_per_sm) {
    const int at_launch = 65536 / (blocks_per_sm * kThreads) / 8 * 8;
    return at_launch + (at_launch - kLoaderRegisters) / kWarpgroups;
  }
};

// 64 elements of each row of a tile, or 128 in FP8, with the 128-byte swizzle.
template <int kRows>
struct alignas(1024) Rows {
  Vector vectors[kRows][8];

  __device__ uint32_t Address(int row, int vector) const {
    return cute::cast_smem_ptr_to_uint(&vectors[row][Swizzle(row, vector)]);
  }
  __device__ Operand<Major::K> Slice(int slice) const {
    return Operand<Major::K>(reinterpret_cast<const Block*>(this)).At(0, slice);
  }
};

// A thread's sums for its warpgroup's two strips. Element 4 j + 2 c + r is that of the tile's row
// 8 j + 2 (lane % 4) + r, and of the warp's column 8 c + lane / 4.
template <int kRows>
using Sums = float[2][kRows / 2];

// A warpgroup's rounded result, on its way from columns in registers to rows in memory.
template <int kRows>
struct Staging {
  static constexpr int kVectors = 2 * kStripColumns / kVectorSize;

  Vector vectors[kRows][kVectors];

  __device__ Vector& At(int row, int vector) { return vectors[row][Swizzle(row, vector)]; }
};

// Some rows times some columns.
struct Work {
  int32_t tile;
  int32_t column_tile;
  int32_t group;
  int32_t first_row;
  int32_t rows;

  // The first column, within its half, of one of a warpgroup's strips.
  template <typename S>
  __device__ int Column(const Product& p, int warpgroup, int strip) const {
    const int index = column_tile * S::kWarpgroups + warpgroup;
    return (p.is_gated ? index : 2 * index + strip) * kStripColumns;
  }
};

// In debug builds a protocol mistake fails the launch within seconds, and does not hang the GPU.
template <typename Condition>
__device__ __forceinline__ void SpinUntil(Condition is_met) {
#ifdef NDEBUG
  while (!is_met()) continue;
#else
  if (is_met()) return;
  for (const int64_t start = clock64(); !is_met();) {
    if (clock64() - start > int64_t{1} << 32) __trap();
  }
#endif
}

struct RingBarriers {
  Barrier full[kMostStages];
  Barrier empty[kMostStages];
};

// One warp's place in the ring, whose length is known only at launch.
template <typename Stage>
class Cursor {
 public:
  __device__ Cursor(RingBarriers& barriers, Stage* stages, int count)
      : barriers_(barriers), stages_(stages), count_(count) {}

  __device__ int slot() const { return slot_; }
  __device__ Barrier& Full() const { return barriers_.full[slot_]; }

  __device__ Stage& WaitEmpty() const {
    SpinUntil([&] { return barriers_.empty[slot_].try_wait(lap_ ^ 1); });
    return stages_[slot_];
  }
  // Only the loaders give up, since a way out of the mainloop makes ptxas serialise its wgmma.
  __device__ const Stage& WaitFull() const {
    Full().wait(lap_);
    return stages_[slot_];
  }
  __device__ void Release(int slot) const { sm90::ArriveForWarp(barriers_.empty[slot]); }
  // For a stage whose loads into registers may still be under way: TMA would not wait for them.
  __device__ void ReleaseAfterLoads() const {
    cutlass::arch::fence_view_async_shared();
    Release(slot_);
  }

  __device__ void Advance() {
    slot_ += stride_;
    if (slot_ >= count_) slot_ -= count_, lap_ ^= 1;
  }
  // Leaves all but every `stride`th stage to others. The ring's length must be a multiple of it.
  __device__ void TakeTurns(int first, int stride) { slot_ = first, stride_ = stride; }

 private:
  RingBarriers& barriers_;
  Stage* const stages_;
  const int count_;
  int slot_ = 0;
  int stride_ = 1;
  uint32_t lap_ = 0;
};

// Copies a box of weights. Those that only one tile reads should not push anything out of L2.
template <typename S>
__device__ __forceinline__ void LoadBox(const CUtensorMap& map, Barrier& full, void* target,
                                        int column, int row, int group) {
  using Hint = cute::TMA::CacheHintSm90;
  cute::SM90_TMA_LOAD_3D::copy(&map, reinterpret_cast<uint64_t*>(&full),
                               uint64_t(S::kIsTall ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST),
                               target, column, row, group);
}

template <typename S>
__device__ __forceinline__ void SyncWarpgroup(int warpgroup) {
  // A barrier that is chosen at run time would make the block reserve all sixteen.
  WithConstant<0, S::kWarpgroups - 1>(warpgroup, [](auto index) {
    asm volatile("bar.sync %0, %1;" ::"n"(1 + index.value), "n"(kWarpgroupSize) : "memory");
  });
}

}  // namespace te_jax::serving
