#pragma once

#include <cstdint>

#include "cuda/sm90/accumulators.cuh"
#include "cuda/sm90/constant.cuh"
#include "cuda/sm90/pipeline.cuh"

// An epilogue has two parts. The math warps call `Finish` on the fp32 sums; if it returns true
// they round the sums and send them in chunks, which the epilogue's warps take in `Drain`.
namespace te_jax::sm90 {

// Writes the product as it is. 16-bit results go through shared memory and leave in whole rows;
// fp32 results and partial tiles leave straight from the registers.
template <typename T, bool kWeightGrad>
struct StoreEpilogue {
  void* out;
  int64_t group_stride;  // In elements; 0 if the groups share one matrix.
  int32_t columns;
  bool fp32;
  bool accumulate;   // Weight gradients only.
  float* partials;   // Weight gradients only.
  const void* bias;  // Products only: [G, columns] of the result's type, or null.
  int tune_store;

  template <Split kSplit>
  __device__ __forceinline__ bool Finish(const Share& share, int warp,
                                         Accumulators<kSplit>& accumulators) const {
    if (kWeightGrad && share.tile.partial != kNoPartial) {
      const int row = share.tile.partial * kTileSize + share.rows.begin - share.tile.rows.begin;
      ForEachSum(share, warp, accumulators, partials + int64_t{row} * kTileSize, kTileSize,
                 [](float& sum, float& element) { element = sum; });
      return false;
    }
    if (!fp32) {
      AddOperands<T>(share, warp, accumulators);
      return true;
    }
    AddOperands<float>(share, warp, accumulators);
    ForEachSum(share, warp, accumulators, Corner<float>(share), columns,
               [](float& sum, float& element) { element = sum; });
    return false;
  }

  template <int kWarps, Split kSplit>
  __device__ __forceinline__ void Drain(const Share& share, int warp,
                                        ChunkReceiver<kSplit>& receiver) const {
    constexpr int kThreads = kWarps * kWarpSize;
    const uint32_t thread = uint32_t(warp) % kWarps * kWarpSize + Lane();
    if (share.Blocks() == 0) {
      return fp32 ? WriteZeros<float, kSplit, kThreads>(share, thread)
                  : WriteZeros<T, kSplit, kThreads>(share, thread);
    }
    if (fp32 || (kWeightGrad && share.tile.partial != kNoPartial)) return;

    using G = Geometry<kSplit>;
    constexpr int kRowsAtOnce = kThreads / G::kRowVectors;
    constexpr int kPasses = G::kChunkRows / kRowsAtOnce;
    const int first_row = thread / G::kRowVectors, vector = thread % G::kRowVectors;
    const int column = G::FirstStrip(share) * kBlockSize + vector * kVectorSize;
    int rows_left = column < ColumnsLeft(share) ? share.rows.size - first_row : 0;
    T* to = Corner<T>(share) + int64_t{first_row} * columns + column;
    for (int chunk = 0; chunk < G::Chunks(share); ++chunk) {
      Vector values[kPasses];
      receiver.Acquire();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        values[pass] = receiver.Read(first_row + pass * kRowsAtOnce % 8, vector,
                                     pass * kRowsAtOnce / 8);
      }
      receiver.Release();
#pragma unroll
      for (const Vector& value : values) {
        if (rows_left > 0) {
          if (tune_store == 0) __stcs(reinterpret_cast<Vector*>(to), value);
else if (tune_store == 1) __stwt(reinterpret_cast<Vector*>(to), value);
else if (tune_store == 2) asm volatile("st.global.L1::no_allocate.L2::cache_hint.v4.b32 [%0], {%1,%2,%3,%4}, %5;" :: "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "l"(0x12F0000000000000ull));
        }
        rows_left -= kRowsAtOnce;
        to += int64_t{kRowsAtOnce} * columns;
      }
    }
  }

 private:
  __device__ int ColumnsLeft(const Share& share) const {
    return columns - share.tile.column * kTileSize;
  }

  // The result at the share's first row and the tile's first column.
  template <typename Out>
  __device__ Out* Corner(const Share& share) const {
    return static_cast<Out*>(out) + share.tile.group * group_stride +
           int64_t{share.rows.begin} * columns + share.tile.column * kTileSize;
  }

  // Calls `visit(sum, element)` for each of the thread's sums that lies inside the result.
  template <Split kSplit, typename Out, typename Visit>
  __device__ __forceinline__ void ForEachSum(const Share& share, int warp,
                                             Accumulators<kSplit>& accumulators, Out* corner,
                                             int64_t row_stride, Visit visit) const {
    using A = Accumulators<kSplit>;
    accumulators.ForEachColumn(share, warp, [&](float* sums, int column) TE_INLINE {
      if (column >= ColumnsLeft(share)) return;
      const int rows_left = share.rows.size - A::Row(0);
      Out* element = corner + A::Row(0) * row_stride + column;
#pragma unroll
      for (int i = 0; i < A::kPerColumn; ++i) {
        if (A::Row(i) - A::Row(0) < rows_left) visit(sums[A::Index(i)], *element);
        element += (A::Row(i + 1) - A::Row(i)) * row_stride;
      }
    });
  }

  // Adds the bias or the earlier result, before the one rounding.
  template <typename Out, Split kSplit>
  __device__ __forceinline__ void AddOperands(const Share& share, int warp,
                                              Accumulators<kSplit>& accumulators) const {
    using A = Accumulators<kSplit>;
    if constexpr (kWeightGrad) {
      if (!accumulate) return;
      ForEachSum(share, warp, accumulators, Corner<Out>(share), columns,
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

  template <typename Out, Split kSplit, int kThreads>
  __device__ void WriteZeros(const Share& share, int thread) const {
    using G = Geometry<kSplit>;
    constexpr int kPerVector = sizeof(Vector) / sizeof(Out);
    constexpr int kRowVectors = G::kStrips * kBlockSize / kPerVector;
    static_assert(kThreads % kRowVectors == 0);
    const int column = G::FirstStrip(share) * kBlockSize + thread % kRowVectors * kPerVector;
    if (column >= ColumnsLeft(share)) return;
    Out* top = Corner<Out>(share) + column;
    for (int row = thread / kRowVectors; row < share.rows.size; row += kThreads / kRowVectors) {
      *reinterpret_cast<Vector*>(top + int64_t{row} * columns) = Vector{};
    }
  }
};

}  // namespace te_jax::sm90
