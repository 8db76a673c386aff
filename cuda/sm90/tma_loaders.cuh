#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cc/base/halves.h"
#include "cc/base/status.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tensor_map.h"
#include "cuda/sm90/wgmma.cuh"

// Operands that TMA loads.
namespace te_jax::sm90 {

struct TensorMap {
  CUtensorMap map;

  __device__ void Prefetch() const { cute::prefetch_tma_descriptor(&map); }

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

// Each group's matrix: [G, N, K] if the reduction is contiguous, else [G, K, N].
template <Major kMajor_>
struct Matrices : TensorMap {
  static constexpr Major kMajor = kMajor_;

  Status Init(const void* data, int64_t groups, int64_t k, int64_t n) {
    return Init(data, groups, k, n, kMajor == Major::K ? n * k : n);
  }

  // A view of N of some wider matrices' columns. They lie in runs, one every `stride` elements: a
  // run for each group if the reduction is contiguous, else for each row.
  Status Init(const void* data, int64_t groups, int64_t k, int64_t n, int64_t stride) {
    if (kMajor == Major::K) return EncodeTensorMap({data, groups, n, k, stride}, kBlockSize, &map);
    return EncodeTensorMap({data, groups, k, n, k * stride, stride}, kBlockSize, &map);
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

// The matrices of an up stage, with a descriptor for each half. A ColumnLoader gives the first
// block of a cluster the gate's strips, and the second block the up half's.
template <Major kMajor_>
struct HalfMatrices {
  static constexpr Major kMajor = kMajor_;

  Matrices<kMajor> halves[kClusterSize];
  int32_t up_begin;  // The first of the strips' columns that lies in the second view.

  Status Init(const Halves& views, int64_t groups, int64_t k, const Strips& strips) {
    up_begin = strips.IsGated() ? strips.Width() : 0;
    TE_RETURN_IF_ERROR(halves[0].Init(views.gate, groups, k, strips.Width(), views.stride));
    return halves[1].Init(views.up, groups, k, strips.Width(), views.stride);
  }

  __device__ void Prefetch() const {
    for (const auto& half : halves) half.Prefetch();
  }

  template <bool kMulticast>
  __device__ void LoadBlock(const Share& share, int begin, int step, Block* to,
                            Barrier& full) const {
    halves[share.rank].template LoadBlock<kMulticast>(share, begin - share.rank * up_begin, step,
                                                      to, full);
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

// The operand that gives the result's columns. Each block loads two of the tile's four strips, but
// none that lies past the result: TMA takes longer to fill a block with zeros than to load one.
template <typename Source>
struct ColumnLoader : Source {
  static constexpr bool kGathers = false;

  template <Divided kDivided>
  __device__ static int Bytes(const Share& share, const Strips& strips) {
    using G = Geometry<kDivided>;
    int count = 0;
#pragma unroll
    for (int i = 0; i < G::kStrips; ++i)
      count += strips.Exists(share.tile.column, G::FirstStrip(share) + i);
    return count * sizeof(Block);
  }

  template <Divided kDivided>
  __device__ void Load(const Share& share, const Strips& strips, int step, Block* to,
                       Barrier& full) const {
    constexpr bool kMulticast = kDivided == Divided::kRows;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int strip = 2 * share.rank + i;
      if (!strips.Exists(share.tile.column, strip)) break;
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
template <Divided kDivided>
struct RowLoader : TensorMap {
  static constexpr Major kMajor = Major::K;
  static constexpr bool kGathers = false;
  static constexpr bool kMulticast = kDivided == Divided::kColumns;
  static constexpr int kBoxRows = kMulticast ? 32 : 64;

  Status Init(const void* data, int64_t rows, int64_t columns, int64_t row_stride) {
    return EncodeTensorMap({data, 1, rows, columns, rows * row_stride, row_stride}, kBoxRows, &map);
  }

  __device__ static int Bytes(const Share& share) {
    return RoundUp(share.rows.size, kBoxRows) * kSwizzleBytes;
  }

  __device__ void Load(const Share& share, int step, Block* to, Barrier& full) const {
    constexpr int kStride = (kMulticast ? kClusterSize : 1) * kBoxRows;
#pragma unroll
    for (int top = 0; top < Geometry<kDivided>::kMaxHeight; top += kStride) {
      const int row = top + (kMulticast ? share.rank * kBoxRows : 0);
      if (row >= share.rows.size) break;
      TensorMap::Load<kMulticast>(reinterpret_cast<char*>(to) + row * kSwizzleBytes, full,
                                  step * kBlockSize, share.rows.begin + row, 0);
    }
  }
};

}  // namespace te_jax::sm90
