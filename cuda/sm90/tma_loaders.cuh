#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cc/base/status.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tensor_map.h"
#include "cuda/sm90/wgmma.cuh"

// Operands that TMA loads. One thread calls `Load` to start one step of the reduction on its way,
// and `Bytes` is how much then arrives in each block, the other block's multicasts included.
namespace te_jax::sm90 {

struct TensorMap {
  CUtensorMap map;

  template <bool kMulticast>
  __device__ void Load(void* to, Barrier& full, int column, int row, int matrix) const {
    constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    auto* barrier = reinterpret_cast<uint64_t*>(&full);
    if constexpr (kMulticast) {
      constexpr uint16_t kBothBlocks = 0b11;
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, kBothBlocks, kHint, to, column, row,
                                             matrix);
    } else {
      cute::SM90_TMA_LOAD_3D::copy(&map, barrier, kHint, to, column, row, matrix);
    }
  }
};

// A source gives 64x64 blocks: 64 of the result's rows or columns from `begin` on, at one step.

// Each group's weights: [G, N, K] if the reduction is contiguous, else [G, K, N].
template <Major kMajor_>
struct Weights : TensorMap {
  static constexpr Major kMajor = kMajor_;

  Status Init(const void* data, int64_t groups, int64_t k, int64_t n) {
    const bool transposed = kMajor == Major::K;
    return EncodeTensorMap({data, groups, transposed ? n : k, transposed ? k : n, k * n},
                           kBlockSize, &map);
  }

  template <bool kMulticast>
  __device__ void LoadBlock(const Share& share, int begin, int step, Block* to,
                            Barrier& full) const {
    const int depth = step * kBlockSize;
    if constexpr (kMajor == Major::K) {
      Load<kMulticast>(to, full, depth, begin, share.tile.group);
    } else {
      Load<kMulticast>(to, full, begin, depth, share.tile.group);
    }
  }
};

// A matrix whose rows are the reduction. A neighbouring group's rows must not be read, since they
// may be NaN. So TMA sees it as M overlapping windows of 64 rows, one from each row on. Reading a
// window from a negative row gives zeros and then the group's first rows.
struct ReducedRows : TensorMap {
  static constexpr Major kMajor = Major::MN;

  Status Init(const void* data, int64_t rows, int64_t columns) {
    return EncodeTensorMap({data, rows, kBlockSize, columns, columns}, kBlockSize, &map);
  }

  template <bool kMulticast>
  __device__ void LoadBlock(const Share& share, int begin, int step, Block* to,
                            Barrier& full) const {
    const int row = step * kBlockSize - share.LeadingZeros();
    Load<kMulticast>(to, full, begin, Min(row, 0), share.tile.reduction.begin + Max(row, 0));
  }
};

// The operand that gives the result's columns. Each block loads two of the tile's four strips.
template <typename Source>
struct ColumnLoader : Source {
  static constexpr bool kGathers = false;

  template <Split kSplit>
  __device__ static int Bytes(const Share&) {
    return Geometry<kSplit>::kStrips * sizeof(Block);
  }

  template <Split kSplit>
  __device__ void Load(const Share& share, const Strips& strips, int step, Block* to,
                       Barrier& full) const {
    constexpr bool kMulticast = kSplit == Split::kRows;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int strip = 2 * share.rank + i;
      Source::template LoadBlock<kMulticast>(share, strips.Begin(share.tile.column, strip), step,
                                             to + (kMulticast ? strip : i), full);
    }
  }
};

// A weight gradient's left operand, whose columns are the result's rows.
struct TransposedRowLoader : ReducedRows {
  static constexpr bool kGathers = false;

  __device__ static int Bytes(const Share& share) {
    return CeilDiv(share.height, kBlockSize) * sizeof(Block);
  }

  __device__ void Load(const Share& share, int step, Block* to, Barrier& full) const {
    for (int block = share.rank; block * kBlockSize < share.height; block += kClusterSize) {
      LoadBlock<true>(share, share.rows.begin + block * kBlockSize, step, to + block, full);
    }
  }
};

// A product's left operand, in boxes of rows. If the blocks share it, they load its boxes by turns.
// The last box may reach into the next group: those rows affect only results that are not stored.
template <Split kSplit>
struct RowLoader : TensorMap {
  static constexpr Major kMajor = Major::K;
  static constexpr bool kGathers = false;
  static constexpr bool kMulticast = kSplit == Split::kColumns;
  static constexpr int kBoxRows = kMulticast ? 32 : 64;

  Status Init(const void* data, int64_t rows, int64_t columns) {
    return EncodeTensorMap({data, 1, rows, columns, rows * columns}, kBoxRows, &map);
  }

  __device__ static int Bytes(const Share& share) {
    return RoundUp(share.rows.size, kBoxRows) * kSwizzleBytes;
  }

  __device__ void Load(const Share& share, int step, Block* to, Barrier& full) const {
    constexpr int kStride = (kMulticast ? kClusterSize : 1) * kBoxRows;
#pragma unroll
    for (int top = 0; top < Geometry<kSplit>::kMaxHeight; top += kStride) {
      const int row = top + (kMulticast ? share.rank * kBoxRows : 0);
      if (row >= share.rows.size) break;
      TensorMap::Load<kMulticast>(reinterpret_cast<char*>(to) + row * kSwizzleBytes, full,
                                  step * kBlockSize, share.rows.begin + row, 0);
    }
  }
};

}  // namespace te_jax::sm90
