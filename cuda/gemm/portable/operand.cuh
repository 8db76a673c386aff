#pragma once

#include <cstdint>
#include <cstring>

#include "cuda/gemm/portable/instructions.cuh"
#include "cuda/gemm/portable/schedule.h"

// One operand's way from global memory, through a stage of shared memory, to a warp's registers.
// An operand has two axes: the depth, which is summed, and the width, which the result keeps.
namespace te_jax::portable {

inline constexpr int kThreads = 128;
inline constexpr int kWarpTileSize = 64;
inline constexpr int kChunkBytes = 16;
inline constexpr int kStageDepthBytes = 128;
inline constexpr int kOperandBytes = kTileSize * kStageDepthBytes;

// A fragment is 16 wide and 32 bytes deep, and a step multiplies one fragment's depth.
inline constexpr int kFragments = kWarpTileSize / 16;
inline constexpr int kSteps = kStageDepthBytes / 32;

// Which axis is contiguous. A stage keeps the orientation that global memory has.
enum class Contiguous { kDepth, kWidth };

template <typename T>
struct Operand {
  const T* origin;  // The tile's first element.
  int64_t stride;
  int32_t width;  // At most kTileSize.
};

template <typename T, Contiguous kContiguous>
struct StageLayout {
  using Element = T;
  static constexpr bool kDepthContiguous = kContiguous == Contiguous::kDepth;
  static constexpr int kDepth = kStageDepthBytes / sizeof(T);
  static constexpr int kRowBytes = kDepthContiguous ? kStageDepthBytes : kTileSize * sizeof(T);
  static constexpr int kRows = kOperandBytes / kRowBytes;

  // ldmatrix transposes only 16-bit elements.
  static constexpr bool kReadByWords = !kDepthContiguous && sizeof(T) == 4;

  // Spreads one read over all banks: it takes a chunk of 8 rows, or by words two chunks of 4 rows.
  __device__ static uint32_t Offset(int row, int chunk) {
    const int swizzle = kReadByWords ? row % 4 * 2 : row % 8;
    return row * kRowBytes + (chunk ^ swizzle) * kChunkBytes;
  }
};

// Fills one stage after another. What lies outside the operand is not read and becomes zero, so
// another group's NaN cannot enter. `kAligned` promises that every row is whole, aligned chunks.
template <typename Layout, bool kAligned>
class StageWriter {
  using T = typename Layout::Element;

  // Each thread moves a unit of every few rows.
  static constexpr int kUnitBytes = kAligned ? kChunkBytes : 4;
  static constexpr int kUnitElements = kUnitBytes / sizeof(T);
  static constexpr int kUnitsPerRow = Layout::kRowBytes / kUnitBytes;
  static constexpr int kRowsPerPass = kThreads / kUnitsPerRow;
  static constexpr int kPasses = Layout::kRows / kRowsPerPass;

 public:
  __device__ explicit StageWriter(const Operand<T>& operand)
      : source_(operand.origin + Row() * operand.stride + Column()),
        stride_(operand.stride),
        width_(operand.width) {}

  // Only the first `depth` of the stage exists, which may be none of it.
  __device__ __forceinline__ void Write(uint32_t stage, int depth) {
    const int rows = (Layout::kDepthContiguous ? width_ : depth) - Row();
    const int columns = (Layout::kDepthContiguous ? depth : width_) - Column();
    if constexpr (kAligned) {
      CopyChunks(stage, columns > 0 ? rows : 0);
    } else {
      CopyWords(stage, rows, columns);
    }
    source_ += Layout::kDepth * (Layout::kDepthContiguous ? 1 : stride_);
  }

 private:
  __device__ static int Row() { return threadIdx.x / kUnitsPerRow; }
  __device__ static int Column() { return threadIdx.x % kUnitsPerRow * kUnitElements; }

  __device__ static uint32_t Offset(int row) {
    const int byte = Column() * sizeof(T);
    return Layout::Offset(row, byte / kChunkBytes) + byte % kChunkBytes;
  }

  __device__ __forceinline__ void CopyChunks(uint32_t stage, int rows) const {
    // A pass is a whole number of the swizzle's periods.
    const uint32_t destination = stage + Offset(Row());
    const T* source = source_;
#pragma unroll
    for (int row = 0; row < Layout::kRows; row += kRowsPerPass) {
      CopyAsync(destination + row * Layout::kRowBytes, source, row < rows);
      source += kRowsPerPass * stride_;
    }
  }

  // cp.async cannot move two bytes, so these go through registers, a batch of loads at a time.
  __device__ __forceinline__ void CopyWords(uint32_t stage, int rows, int columns) const {
    constexpr int kBatch = 16;
    const T* source = source_;
#pragma unroll 1
    for (int first = 0; first < kPasses; first += kBatch) {
      T units[kBatch][kUnitElements];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int j = 0; j < kUnitElements; ++j) {
          const bool inside = (first + i) * kRowsPerPass < rows && j < columns;
          units[i][j] = inside ? source[j] : T(0.0f);
        }
        source += kRowsPerPass * stride_;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        uint32_t word;
        memcpy(&word, units[i], sizeof(word));
        StoreShared(stage + Offset(Row() + (first + i) * kRowsPerPass), word);
      }
    }
  }

  const T* source_;
  const int64_t stride_;
  const int32_t width_;
};

// A fragment's four registers hold its quarters. mma.sync takes the left operand's with the width
// varying fastest, and the right operand's as two pairs in which the depth does.
enum class Side { kLeft, kRight };

template <typename Layout, Side kSide>
class FragmentReader {
  using T = typename Layout::Element;

 public:
  // The warp's part of the width begins at `first`.
  __device__ explicit FragmentReader(int first) {
    const int lane = threadIdx.x % 32, quarter = lane / 8;
    if constexpr (Layout::kDepthContiguous) {
      offset_ = Layout::Offset(first + WidthHalf(quarter) * 8 + lane % 8, DepthHalf(quarter));
    } else if constexpr (Layout::kReadByWords) {
      const int column = first + lane / 4;
      offset_ = Layout::Offset(lane % 4, column / 4) + column % 4 * 4;
    } else {
      offset_ = Layout::Offset(DepthHalf(quarter) * 8 + lane % 8, first / 8 + WidthHalf(quarter));
    }
  }

  __device__ __forceinline__ void Read(uint32_t stage, int step,
                                       uint32_t (&fragments)[kFragments][4]) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if constexpr (Layout::kDepthContiguous) {
        LoadMatrices<false>(stage + Moved(16 * i, 2 * step), fragments[i]);
      } else if constexpr (Layout::kReadByWords) {
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
          fragments[i][quarter] = LoadShared(
              stage + Moved(8 * step + 4 * DepthHalf(quarter), 4 * i + 2 * WidthHalf(quarter)));
        }
      } else {
        LoadMatrices<true>(stage + Moved(16 * step, 2 * i), fragments[i]);
      }
      if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (uint32_t& word : fragments[i]) word = RoundToTf32(word);
      }
    }
  }

 private:
  static constexpr int WidthHalf(int quarter) {
    return kSide == Side::kLeft ? quarter % 2 : quarter / 2;
  }
  static constexpr int DepthHalf(int quarter) {
    return kSide == Side::kLeft ? quarter / 2 : quarter % 2;
  }

  // `rows` keeps the swizzle's phase, and `chunks` shares no bit with the lane's own chunk.
  __device__ uint32_t Moved(int rows, int chunks) const {
    return (offset_ ^ (chunks * kChunkBytes)) + rows * Layout::kRowBytes;
  }

  uint32_t offset_;
};

}  // namespace te_jax::portable
