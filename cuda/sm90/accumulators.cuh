#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90.hpp>

#include "cuda/common/elements.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace te_jax::sm90 {

// A math thread's part of the tile, in wgmma's layout. Of each strip it has two columns, 8 apart,
// and of every 8 rows two adjacent ones.
template <Divided kDivided>
struct Accumulators : Geometry<kDivided> {
  using G = Geometry<kDivided>;
  static constexpr int kCount = 128;
  static constexpr int kPerStrip = kCount / G::kStripsPerWarpgroup;

  float sums[kCount];

  // `warp` counts the math warps. The strip is numbered within the block.
  __device__ static int Strip(int warp, int own) { return warp / 4 * G::kStripsPerWarpgroup + own; }

  // Calls `visit(sums, column)` for each of the thread's columns, numbered within the tile. The
  // i-th of its kPerColumn values is sums[Index(i)], and lies in the share's row Row(warp, i).
  template <typename Visit>
  __device__ __forceinline__ void ForEachColumn(const Share& share, int warp, Visit visit) {
#pragma unroll
    for (int own = 0; own < G::kStripsPerWarpgroup; ++own) {
      const int strip = G::FirstStrip(share) + Strip(warp, own);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        visit(sums + own * kPerStrip + 2 * half,
              strip * kBlockSize + warp % 4 * 16 + half * 8 + Lane() / 4);
      }
    }
  }
  static constexpr int kPerColumn = kPerStrip / 2;
  __device__ static constexpr int Index(int i) { return i / 2 * 4 + i % 2; }
  __device__ static int Row(int /*warp*/, int i) { return i / 2 * 8 + i % 2 + Lane() % 4 * 2; }
};

// Rounds a finished tile and hands it to the epilogue, transposed, through the two chunk slots.
// The other two chunks wait in registers and follow during the next tile's mainloop, so the tensor
// cores never wait for a store.
template <typename T, Divided kDivided>
class ChunkSender {
  using G = Geometry<kDivided>;
  static constexpr int kChunkSlots = 2;
  // One stmatrix moves 16 rows of the warp's 16 columns of a strip, and a chunk takes four.
  static constexpr int kMovesPerStrip = 4 / G::kStripsPerWarpgroup;
  using Packed = uint32_t[4][4];

 public:
  using Shared = SharedMemory</*kStages=*/4, kChunkSlots>;

  __device__ ChunkSender(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void Send(const Accumulators<kDivided>& from, int chunks) {
#pragma unroll
    for (int chunk = 0; chunk < kChunkSlots; ++chunk) {
      if (chunk >= chunks) return;
      Round(from, chunk, first_);
      shared_.chunks.WaitEmpty(position_);
      Write(first_);
    }
    if (chunks == kChunkSlots) return;
    Round(from, 2, first_);
    Round(from, 3, second_);
    holds_first_ = true;
    holds_second_ = chunks == 4;
  }

  // Sends a held chunk if there is room for it.
  __device__ __forceinline__ void Poll() {
    if ((holds_first_ || holds_second_) && shared_.chunks.IsEmpty(position_)) WriteHeld();
  }

  __device__ __forceinline__ void Flush() {
#pragma unroll 1
    while (holds_first_ || holds_second_) {
      shared_.chunks.WaitEmpty(position_);
      WriteHeld();
    }
  }

 private:
  __device__ __forceinline__ static void Round(const Accumulators<kDivided>& from, int chunk,
                                               Packed& to) {
#pragma unroll
    for (int move = 0; move < 4; ++move) {
      const float* sums = from.sums + move / kMovesPerStrip * from.kPerStrip +
                          (chunk * kMovesPerStrip + move % kMovesPerStrip) * 8;
#pragma unroll
      for (int i = 0; i < 4; ++i) to[move][i] = Pack<T>(sums[2 * i], sums[2 * i + 1]);
    }
  }

  __device__ __forceinline__ void WriteHeld() {
    if (holds_first_) {
      Write(first_);
      holds_first_ = false;
    } else {
      Write(second_);
      holds_second_ = false;
    }
  }

  __device__ __forceinline__ void Write(const Packed& packed) {
    Chunk& chunk = shared_.ChunkAt(position_);
#pragma unroll
    for (int move = 0; move < 4; ++move) {
      const int strip = Accumulators<kDivided>::Strip(warp_, move / kMovesPerStrip);
      const int row = move % kMovesPerStrip * 16 + Lane() / 16 * 8 + Lane() % 8;
      const int vector = Swizzle(Lane(), warp_ % 4 * 2 + Lane() / 8 % 2);
      const uint32_t* p = packed[move];
      cute::SM90_U16x8_STSM_T::copy(
          p[0], p[1], p[2], p[3],
          reinterpret_cast<cute::uint128_t&>(chunk.rows[strip * G::kChunkRows + row][vector]));
    }
    ArriveForWarp(shared_.chunks.Full(position_++));
  }

  Shared& shared_;
  const int warp_;
  uint32_t position_ = 0;
  bool holds_first_ = false, holds_second_ = false;
  Packed first_, second_;
};

}  // namespace te_jax::sm90
