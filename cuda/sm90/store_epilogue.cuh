#pragma once

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <type_traits>

#include "cc/base/constant.h"
#include "cc/base/gemm.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tensor_map.h"

namespace te_jax::sm90 {

// Writes the product as it is. Results of type T go through shared memory, and leave it by TMA
// unless they are floats. Partial tiles, and the fp32 results of all but weight gradients, leave
// straight from the registers.
//
// A weight gradient may have two results. Its strips are then gated, and each half of a tile goes
// to a result of its own.
template <typename T, bool kWeightGrad, int kResults = 1>
struct StoreEpilogue {
  static_assert(kResults == 1 || (kWeightGrad && kResults == 2));
  static constexpr int kWidth = kTileSize / kResults;  // A tile's columns in each result.
  static constexpr bool kFloats = std::is_same_v<T, float>;

  // Each result as overlapping windows of a chunk's rows; window r ends just before row r. A store
  // that starts inside a window is cut at its end, and so spares the next tile's rows.
  CUtensorMap windows[kResults];
  void* out[kResults];
  int32_t group_rows;  // 0 if the groups share one matrix.
  int32_t columns;     // Of each result.
  bool fp32;           // Products only.
  bool accumulate;     // Weight gradients only.
  float* partials;     // Weight gradients only.
  const void* bias;    // Products only: [G, columns] of the result's type, or null.

  template <Divided kDivided>
  Status Init(const GroupedGemm& problem) {
    out[0] = problem.out;
    bias = problem.bias;
    fp32 = problem.out_type == DType::kF32;
    return InitResults<kDivided>(problem, problem.groups.rows);
  }

  template <Divided kDivided>
  Status Init(const GroupedWeightGrad& problem, void* out_up, float* partial_tiles) {
    out[0] = problem.out;
    if constexpr (kResults == 2) out[1] = out_up;
    group_rows = problem.k;
    accumulate = problem.accumulate;
    partials = partial_tiles;
    return InitResults<kDivided>(problem, problem.groups.count * problem.k);
  }

  template <typename A>
  __device__ __forceinline__ bool Finish(const Share& share, int warp, A& accumulators) const {
    if (kWeightGrad && share.tile.partial != kNoPartial) {
      const int row = share.tile.partial * kTileSize + share.rows.begin - share.tile.rows.begin;
      ForEachSum(share, warp, accumulators, partials + int64_t{row} * kTileSize, kTileSize,
                 [](float& sum, float& element) { element = sum; });
      return false;
    }
    if (!FromRegisters()) {
      AddOperands<T>(share, warp, accumulators);
      return true;
    }
    AddOperands<float>(share, warp, accumulators);
    ForEachSum(share, warp, accumulators, Corner<float>(share, ResultOfWarp(warp)), columns,
               [](float& sum, float& element) { element = sum; });
    return false;
  }

  template <int kWarps, typename Receiver>
  __device__ __forceinline__ void Drain(const Share& share, int warp, Receiver& receiver) const {
    using G = typename Receiver::G;
    static_assert(kResults == 1 || (G::kStrips * kBlockSize == kTileSize && kWarps == G::kStrips),
                  "a block has both halves, and no thread has columns of both");
    if (share.Blocks() == 0) {
      constexpr int kThreads = kWarps * kWarpSize;
      const int thread = warp * kWarpSize + Lane();
      return FromRegisters() ? WriteZeros<float, G, kThreads>(share, thread)
                             : WriteZeros<T, G, kThreads>(share, thread);
    }
    if (FromRegisters() || (kWeightGrad && share.tile.partial != kNoPartial)) return;
    if constexpr (kFloats) {
      StoreFloats<kWarps>(share, warp, receiver);
    } else {
      StoreByTma<kWarps>(share, warp, receiver);
    }
  }

 private:
  template <Divided kDivided, typename Problem>
  Status InitResults(const Problem& problem, int64_t rows) {
    columns = problem.n;
    if (kFloats || FromRegisters()) return Status::Ok();
    constexpr int kRows = Geometry<kDivided>::kChunkRows;
    for (int result = 0; result < kResults; ++result) {
      const T* before_start = static_cast<T*>(out[result]) - kRows * problem.n;
      TE_RETURN_IF_ERROR(EncodeTensorMap({before_start, rows + 1, kRows, columns, columns}, kRows,
                                         &windows[result]));
    }
    return Status::Ok();
  }

  TE_HOST_DEVICE bool FromRegisters() const { return !kWeightGrad && fp32; }

  template <int kWarps, typename Receiver>
  __device__ __forceinline__ void StoreByTma(const Share& share, int warp,
                                             Receiver& receiver) const {
    using G = typename Receiver::G;
    int end = FirstRow(share);
    for (int left = share.rows.size; left > 0; left -= G::kChunkRows) {
      const int rows = Min(left, G::kChunkRows);
      end += rows;
      receiver.Acquire();
      if (cute::elect_one_sync()) {
        cute::tma_store_fence();
        for (int strip = warp; strip < G::kStrips; strip += kWarps) {
          const int in_tile = (G::FirstStrip(share) + strip) * kBlockSize,
                    result = ResultOf(in_tile);
          const int column = Origin(share, result) + in_tile;
          if (column >= columns) break;
          cute::SM90_TMA_STORE_3D::copy(&windows[result], receiver.Strip(strip), column,
                                        G::kChunkRows - rows, end);
        }
        cute::tma_store_arrive();
        cute::tma_store_wait<0>();
      }
      receiver.Release();
    }
  }

  // A warp takes a piece of a chunk at a time, and eight lanes a row of a box. TMA could add to
  // the earlier result too, but L2 makes such additions at only about 1 TB/s.
  template <int kWarps, typename Receiver>
  __device__ __forceinline__ void StoreFloats(const Share& share, int warp,
                                              Receiver& receiver) const {
    using G = typename Receiver::G;
    using Shape = ChunkShape<Receiver::kDivided, float>;
    // The two warps of a product that gathers nothing have registers for only half as many.
    constexpr int kTurns = 2 * kWarps, kRowsAtOnce = 4, kPiece = kTurns * kRowsAtOnce;
    // The whole tile's would push the operands out of L2.
    constexpr int kAhead = 2 * Shape::kRows;
    if (accumulate) PrefetchEarlierResult<G, kWarps>(share, warp, 0, kAhead);
#pragma unroll 1
    for (int top = 0; top < share.rows.size; top += Shape::kRows) {
      if (accumulate) PrefetchEarlierResult<G, kWarps>(share, warp, top + kAhead, Shape::kRows);
#pragma unroll 1
      for (int begin = warp * kPiece; begin < Shape::kBoxes * Shape::kRows;
           begin += kWarps * kPiece) {
        const int first =
            G::FirstStrip(share) * kBlockSize + begin / Shape::kRows * Shape::kBoxColumns;
        const int result = ResultOf(first), column = first + Lane() % 8 * 4;
        const int row = top + begin % Shape::kRows + Lane() / 8;
        const int rows_left = share.rows.size - row,
                  columns_left = ColumnsLeft(share, result) - column;
        float* own = Corner<float>(share, result) + int64_t{row} * columns + column;
        const auto for_each = [&](auto visit) TE_INLINE {
          int stride = columns;
          // Otherwise every address stays in registers, and they spill.
          asm volatile("" : "+r"(stride));
#pragma unroll
          for (int turn = 0; turn < kTurns; ++turn) {
            const int down = turn * kRowsAtOnce % Shape::kRows;
            const int across = turn * kRowsAtOnce / Shape::kRows * Shape::kBoxColumns;
            auto* address = reinterpret_cast<float4*>(own + int64_t{down} * stride + across);
            visit(turn, address, down < rows_left && across < columns_left);
          }
        };
        float4 sums[kTurns] = {};
        for_each([&](int turn, const float4* address, bool is_inside) {
          if (is_inside && accumulate) sums[turn] = __ldcs(address);
        });
        receiver.Acquire();
        const auto* terms = reinterpret_cast<const float4*>(receiver.Strip(0)) + begin * 8;
        for_each([&](int turn, float4* address, bool is_inside) {
          if (!is_inside) return;
          const int in_octet = turn % 2 * kRowsAtOnce + Lane() / 8;
          const float4 a = sums[turn],
                       b = terms[(turn / 2 * 8 + in_octet) * 8 + Swizzle(in_octet, Lane() % 8)];
          __stcs(address, float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w});
        });
      }
      receiver.Release();
    }
  }

  // Asks L2 for `rows` of the share's rows, from `top` on.
  template <typename G, int kWarps>
  __device__ void PrefetchEarlierResult(const Share& share, int warp, int top, int rows) const {
    constexpr int kColumns = G::kStrips * kBlockSize / kResults;
#pragma unroll
    for (int result = 0; result < kResults; ++result) {
      const int first = G::FirstStrip(share) * kBlockSize + result * kWidth;
      const int count = Min(kColumns, ColumnsLeft(share, result) - first);
      if (count <= 0) return;
#pragma unroll 1
      for (int row = top + warp; row < Min(top + rows, share.rows.size); row += kWarps) {
        PrefetchIntoL2(Corner<T>(share, result) + int64_t{row} * columns + first,
                       count * sizeof(T));
      }
    }
  }

  __device__ int FirstRow(const Share& share) const {
    return share.tile.group * group_rows + share.rows.begin;
  }

  __device__ static int ResultOf(int in_tile) { return kResults == 1 ? 0 : in_tile / kWidth; }

  // With two results, each math warpgroup has the sums of one.
  __device__ static int ResultOfWarp(int warp) { return kResults == 1 ? 0 : warp / 4; }

  // What turns a column of the tile into a column of the result that it lies in.
  __device__ static int Origin(const Share& share, int result) {
    return (share.tile.column - result) * kWidth;
  }

  // The column of the tile at which that result ends.
  __device__ int ColumnsLeft(const Share& share, int result = 0) const {
    return columns - Origin(share, result);
  }

  // That result at the share's first row, where the tile's first column would lie.
  template <typename Out>
  __device__ Out* Corner(const Share& share, int result) const {
    return static_cast<Out*>(out[result]) + int64_t{FirstRow(share)} * columns +
           Origin(share, result);
  }

  // Calls `visit(sum, element)` for each of the thread's sums that lies inside the result.
  template <typename A, typename Out, typename Visit>
  __device__ __forceinline__ void ForEachSum(const Share& share, int warp, A& accumulators,
                                             Out* corner, int64_t row_stride, Visit visit) const {
    accumulators.ForEachColumn(share, warp, [&](float* sums, int column) TE_INLINE {
      if (column >= ColumnsLeft(share, ResultOfWarp(warp))) return;
      int rows_left = share.rows.size - A::Row(warp, 0);
      // Otherwise the columns share their rows' comparisons, and keeping those spills registers.
      asm volatile("" : "+r"(rows_left));
      Out* element = corner + A::Row(warp, 0) * row_stride + column;
#pragma unroll
      for (int i = 0; i < A::kPerColumn; ++i) {
        if (A::Row(warp, i) - A::Row(warp, 0) < rows_left) visit(sums[A::Index(i)], *element);
        element += (A::Row(warp, i + 1) - A::Row(warp, i)) * row_stride;
      }
    });
  }

  // Adds the bias or the earlier result, before the one rounding.
  template <typename Out, typename A>
  __device__ __forceinline__ void AddOperands(const Share& share, int warp, A& accumulators) const {
    if constexpr (kWeightGrad) {
      if (kFloats || !accumulate) return;
      ForEachSum(share, warp, accumulators, Corner<Out>(share, ResultOfWarp(warp)), columns,
                 [](float& sum, const Out& element) { sum += float(element); });
    } else if (bias) {
      const Out* own_bias = static_cast<const Out*>(bias) + int64_t{share.tile.group} * columns +
                            share.tile.column * kTileSize;
      accumulators.ForEachColumn(share, warp, [&](float* sums, int column) TE_INLINE {
        const float value = own_bias[Min(column, ColumnsLeft(share) - 1)];
#pragma unroll
        for (int i = 0; i < A::kPerColumn; ++i) sums[A::Index(i)] += value;
      });
    }
  }

  template <typename Out, typename G, int kThreads>
  __device__ void WriteZeros(const Share& share, int thread) const {
    constexpr int kPerVector = sizeof(Vector) / sizeof(Out);
    constexpr int kRowVectors = G::kStrips * kBlockSize / kPerVector;
    constexpr int kAcross = Min(kThreads, kRowVectors);
    static_assert(kThreads % kAcross == 0 && kRowVectors % kAcross == 0);
#pragma unroll
    for (int left = 0; left < kRowVectors; left += kAcross) {
      const int column = G::FirstStrip(share) * kBlockSize + (left + thread % kAcross) * kPerVector;
      if (column >= ColumnsLeft(share, ResultOf(column))) return;
      Out* top = Corner<Out>(share, ResultOf(column)) + column;
      for (int row = thread / kAcross; row < share.rows.size; row += kThreads / kAcross) {
        *reinterpret_cast<Vector*>(top + int64_t{row} * columns) = Vector{};
      }
    }
  }
};

}  // namespace te_jax::sm90
