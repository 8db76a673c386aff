#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "cuda/common/cuda_status.h"
#include "cuda/gemm/portable/epilogue.cuh"
#include "cuda/gemm/portable/kernels.h"
#include "cuda/gemm/portable/mainloop.cuh"

// One block computes one tile. Where shared memory allows, an SM runs two, and one's epilogue hides
// behind the other's mainloop.
namespace te_jax::portable {

// A tile's place in a result with `stride` columns, in elements.
struct Placement {
  int64_t out_index;
  int64_t stride;
  const void* addend;
  int64_t addend_index;
  int64_t addend_stride;
  int32_t rows;
  int32_t columns;

  template <typename Out>
  __device__ Destination<Out> In(void* out) const {
    const Out* first_addend = addend ? static_cast<const Out*>(addend) + addend_index : nullptr;
    return {static_cast<Out*>(out) + out_index, stride, first_addend, addend_stride, rows, columns};
  }
};

template <typename T, bool kAligned>
__device__ __forceinline__ void Store(const WarpSums& sums, void* shared, void* out, DType out_type,
                                      const Placement& placement) {
  constexpr int kCount = kAligned ? 4 : 1;
  const float* staging = StageSums(sums, shared);
  if (sizeof(T) == 4 || out_type == DType::kF32) {
    StoreSums<kCount>(staging, placement.In<float>(out));
  } else {
    StoreSums<kCount>(staging, placement.In<T>(out));
  }
}

__device__ __forceinline__ int32_t TileExtent(int64_t left) {
  return Min<int64_t>(left, kTileSize);
}

template <typename T, Contiguous kRhs, bool kAligned>
__global__ void __launch_bounds__(kThreads, 2)
    GroupedGemmKernel(const GroupedGemm p, const Segments segments, const int32_t column_tiles) {
  extern __shared__ __align__(128) char shared[];
  const int32_t segment = segments.Find(blockIdx.x / column_tiles);
  if (segment == segments.count) return;

  const int32_t segment_rows = segments.Rows(segment);
  const TileIndex tile = TileAt(blockIdx.x - segments.first_row_tile[segment] * column_tiles,
                                CeilDiv(segment_rows, kTileSize), column_tiles);
  const int64_t row = segments.first_row[segment] + tile.row * kTileSize;
  const int64_t column = int64_t{tile.column} * kTileSize;
  const int32_t rows = TileExtent(segment_rows - tile.row * kTileSize);
  const int32_t columns = TileExtent(p.n - column);
  const int64_t group = Segments::GroupOf(segment);
  const bool in_group = segments.IsGroup(segment);

  const T* matrix = static_cast<const T*>(p.rhs) + group * p.k * p.n;
  const Operand<T> lhs = {static_cast<const T*>(p.lhs) + row * p.k, p.k, rows};
  const Operand<T> rhs = kRhs == Contiguous::kDepth
                             ? Operand<T>{matrix + column * p.k, p.k, columns}
                             : Operand<T>{matrix + column, p.n, columns};
  WarpSums sums{};
  Multiply<T, Contiguous::kDepth, kRhs, kAligned>(lhs, rhs, in_group ? p.k : 0, shared, sums);

  const void* bias = in_group ? p.bias : nullptr;
  Store<T, kAligned>(sums, shared, p.out, p.out_type,
                     {row * p.n + column, p.n, bias, group * p.n + column, 0, rows, columns});
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads, 2)
    WeightGradKernel(const GroupedWeightGrad p, const Segments segments,
                     const int32_t column_tiles) {
  extern __shared__ __align__(128) char shared[];
  const int32_t row_tiles = CeilDiv<int64_t>(p.k, kTileSize), tiles = row_tiles * column_tiles;
  const int32_t group = blockIdx.x / tiles, segment = Segments::OfGroup(group);
  const int32_t depth = segments.Rows(segment);
  if (depth == 0 && p.accumulate) return;

  const TileIndex tile = TileAt(blockIdx.x % tiles, row_tiles, column_tiles);
  const int64_t row = int64_t{tile.row} * kTileSize, column = int64_t{tile.column} * kTileSize;
  const int32_t rows = TileExtent(p.k - row), columns = TileExtent(p.n - column);
  const int64_t first = segments.first_row[segment];

  const Operand<T> lhs = {static_cast<const T*>(p.lhs) + first * p.k + row, p.k, rows};
  const Operand<T> rhs = {static_cast<const T*>(p.rhs) + first * p.n + column, p.n, columns};
  WarpSums sums{};
  Multiply<T, Contiguous::kWidth, Contiguous::kWidth, kAligned>(lhs, rhs, depth, shared, sums);

  const int64_t index = (group * p.k + row) * p.n + column;
  Store<T, kAligned>(sums, shared, p.out, p.out_type,
                     {index, p.n, p.accumulate ? p.out : nullptr, index, p.n, rows, columns});
}

// Whether every row of every matrix is made of whole, aligned chunks.
template <typename Problem>
bool IsAligned(const Problem& p, const void* bias = nullptr) {
  const auto bits = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const uintptr_t row_bytes = (p.k | p.n) * SizeOf(p.in_type);
  return (bits(p.lhs) | bits(p.rhs) | bits(p.out) | bits(bias) | row_bytes) % kChunkBytes == 0;
}

template <typename Problem>
Status LaunchTiles(void (*kernel)(Problem, Segments, int32_t), const Problem& problem,
                   Segments segments, int64_t row_tiles, cudaStream_t stream) {
  const int64_t column_tiles = CeilDiv<int64_t>(problem.n, kTileSize);
  const int64_t blocks = row_tiles * column_tiles;
  if (blocks > std::numeric_limits<int32_t>::max()) {
    return Status::InvalidArgument("the result has " + std::to_string(blocks) +
                                   " tiles, more than one launch can have");
  }
  TE_RETURN_IF_CUDA_ERROR(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  kernel<<<blocks, kThreads, kSharedBytes, stream>>>(problem, segments, column_tiles);
  return ToStatus(cudaGetLastError(), "launching the portable grouped GEMM");
}

template <typename T>
Status Kernels<T>::Launch(const GroupedGemm& problem, Segments segments, cudaStream_t stream) {
  const bool aligned = IsAligned(problem, problem.bias);
  const auto kernel = problem.transpose_rhs
                          ? (aligned ? GroupedGemmKernel<T, Contiguous::kDepth, true>
                                     : GroupedGemmKernel<T, Contiguous::kDepth, false>)
                          : (aligned ? GroupedGemmKernel<T, Contiguous::kWidth, true>
                                     : GroupedGemmKernel<T, Contiguous::kWidth, false>);
  const int64_t row_tiles = MaxRowTiles(problem.groups.rows, segments.count);
  return LaunchTiles(kernel, problem, segments, row_tiles, stream);
}

template <typename T>
Status Kernels<T>::Launch(const GroupedWeightGrad& problem, Segments segments,
                          cudaStream_t stream) {
  const auto kernel = IsAligned(problem) ? WeightGradKernel<T, true> : WeightGradKernel<T, false>;
  const int64_t row_tiles = problem.groups.count * CeilDiv<int64_t>(problem.k, kTileSize);
  return LaunchTiles(kernel, problem, segments, row_tiles, stream);
}

}  // namespace te_jax::portable
