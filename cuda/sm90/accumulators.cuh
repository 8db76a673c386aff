#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90.hpp>
#include <type_traits>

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

// Rounds a finished tile to Out and hands it to the epilogue, transposed, through the chunk slots.
// The last two chunks wait in registers and follow during the next tile's mainloop. So the tensor
// cores never wait for a 16-bit store. Floats are eight chunks, and take a stage's room for three.
template <typename Out, Divided kDivided>
class ChunkSender {
  using G = Geometry<kDivided>;
  using Shape = ChunkShape<kDivided, Out>;
  static constexpr bool kFloats = std::is_same_v<Out, float>;
  static constexpr int kChunkSlots = kFloats ? 5 : 2;
  static constexpr int kSentAtOnce = Shape::kChunks - 2;
  // A thread's part of a chunk is four moves of four registers. Each is of the warp's 16 columns of
  // a strip: 16 rows by one stmatrix, or 8 rows of floats.
  static constexpr int kMovesPerStrip = 4 / G::kStripsPerWarpgroup;
  using Packed = uint32_t[4][4];

 public:
  using Shared = SharedMemory</*kStages=*/kFloats ? 3 : 4, kChunkSlots>;

  __device__ ChunkSender(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void Send(const Accumulators<kDivided>& from, const Share& share) {
    const int chunks = CeilDiv(share.rows.size, Shape::kRows);
#pragma unroll
    for (int chunk = 0; chunk < kSentAtOnce; ++chunk) {
      if (chunk >= chunks) return;
      Round(from, chunk, first_);
      shared_.chunks.WaitEmptyAsOne(position_);
      Write(first_);
    }
    if (chunks == kSentAtOnce) return;
    Round(from, kSentAtOnce, first_);
    Round(from, kSentAtOnce + 1, second_);
    holds_first_ = true;
    holds_second_ = chunks == Shape::kChunks;
  }

  // Sends a held chunk if there is room for it.
  __device__ __forceinline__ void Poll() {
    if ((holds_first_ || holds_second_) && shared_.chunks.IsEmpty(position_)) WriteHeld();
  }

  __device__ __forceinline__ void Flush() {
#pragma unroll 1
    while (holds_first_ || holds_second_) {
      shared_.chunks.WaitEmptyAsOne(position_);
      WriteHeld();
    }
  }

 private:
  __device__ __forceinline__ static void Round(const Accumulators<kDivided>& from, int chunk,
                                               Packed& to) {
#pragma unroll
    for (int move = 0; move < 4; ++move) {
      const float* sums = from.sums + move / kMovesPerStrip * from.kPerStrip +
                          (chunk * kMovesPerStrip + move % kMovesPerStrip) * (kFloats ? 4 : 8);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kFloats) {
          // A plain copy would share the sum's register, and ptxas would then serialise wgmma.
          to[move][i] = __float_as_uint(__fadd_rn(sums[i], 0));
        } else {
          to[move][i] = Pack<Out>(sums[2 * i], sums[2 * i + 1]);
        }
      }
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
      if constexpr (kFloats) {
        WriteFloats(packed[move], chunk, strip, move % kMovesPerStrip * 8);
      } else {
        WritePairs(packed[move], chunk, strip, move % kMovesPerStrip * 16);
      }
    }
    ArriveForWarp(shared_.chunks.Full(position_++));
  }

  __device__ __forceinline__ void WritePairs(const uint32_t (&pairs)[4], Chunk& chunk, int strip,
                                             int top) const {
    const int row = top + Lane() / 16 * 8 + Lane() % 8;
    const int vector = Swizzle(Lane(), warp_ % 4 * 2 + Lane() / 8 % 2);
    cute::SM90_U16x8_STSM_T::copy(
        pairs[0], pairs[1], pairs[2], pairs[3],
        reinterpret_cast<cute::uint128_t&>(chunk.rows[strip * Shape::kRows + row][vector]));
  }

  // The swizzle spreads a store's four rows of eight columns over all banks.
  __device__ __forceinline__ void WriteFloats(const uint32_t (&floats)[4], Chunk& chunk, int strip,
                                              int top) const {
    const int box = 2 * strip + warp_ % 4 / 2;
    const int row = Lane() % 4 * 2, column = warp_ % 2 * 16 + Lane() / 4;
    int first = (row * 8 + Swizzle(row, column / 4)) * 4 + column % 4;
    asm volatile("" : "+r"(first));  // Otherwise all four indices stay in registers, and spill.
    auto* words = reinterpret_cast<uint32_t*>(chunk.rows[box * Shape::kRows + top]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The next row has the next vector's swizzle, and 8 columns on lies two vectors on.
      words[(first ^ i * 4) + i % 2 * 32] = floats[i];
    }
  }

  Shared& shared_;
  const int warp_;
  uint32_t position_ = 0;
  bool holds_first_ = false, holds_second_ = false;
  Packed first_, second_;
};

}  // namespace te_jax::sm90
