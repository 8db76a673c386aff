#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuda/gemm/portable/mainloop.cuh"

namespace te_jax::portable {

// Where a tile goes: out = sums + addend.
template <typename Out>
struct Destination {
  Out* out;  // The tile's first element.
  int64_t stride;
  const Out* addend;      // May be null, or `out`.
  int64_t addend_stride;  // 0 for a bias.
  int32_t rows;
  int32_t columns;
};

// The sums pass through shared memory so that each warp writes whole lines.
inline constexpr int kStagingPitch = kWarpTileSize + 8;  // Floats. The padding spreads the banks.
inline constexpr int kStagingFloats = kWarpTileSize * kStagingPitch;
static_assert(kThreads / 32 * kStagingFloats * sizeof(float) <= kSharedBytes);

// Returns the warp's sums as a row-major matrix.
__device__ __forceinline__ const float* StageSums(const WarpSums& sums, void* shared) {
  float* staging = static_cast<float*>(shared) + threadIdx.x / 32 * kStagingFloats;
  const int lane = threadIdx.x % 32;
  float* mine = staging + lane / 4 * kStagingPitch + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * kFragments; ++j) {
      const float* pair = &sums.tiles[i / 2][j][i % 2 * 2];
      *reinterpret_cast<float2*>(mine + 8 * i * kStagingPitch + 8 * j) = {pair[0], pair[1]};
    }
  }
  __syncwarp();
  return staging;
}

template <typename T, int kCount>
struct alignas(kCount * sizeof(T)) Packed {
  T values[kCount];

  // By an intrinsic, since the compiler splits a plain store into one for each word.
  __device__ void StoreTo(T* address) const {
    if constexpr (kCount == 1) {
      *address = values[0];
    } else {
      std::conditional_t<sizeof(values) == sizeof(uint2), uint2, uint4> bits;
      static_assert(sizeof(bits) == sizeof(values));
      memcpy(&bits, values, sizeof(bits));
      __stcs(reinterpret_cast<decltype(bits)*>(address), bits);
    }
  }
};

// Each lane writes `kCount` elements at a time, which must divide the strides and the alignments.
template <int kCount, typename Out>
__device__ __forceinline__ void StoreSums(const float* staging, const Destination<Out>& to) {
  constexpr int kLanesPerRow = 16, kRowsPerPass = 32 / kLanesPerRow;
  using Sums = Packed<float, kCount>;
  using Values = Packed<Out, kCount>;
  const int lane = threadIdx.x % 32, top = WarpSums::FirstRow(), left = WarpSums::FirstColumn();
  const int rows = Min(kWarpTileSize, to.rows - top);
  const int columns = Min(kWarpTileSize, to.columns - left);
  for (int column = lane % kLanesPerRow * kCount; column < columns;
       column += kLanesPerRow * kCount) {
#pragma unroll 4
    for (int row = lane / kLanesPerRow; row < rows; row += kRowsPerPass) {
      Sums sums = *reinterpret_cast<const Sums*>(staging + row * kStagingPitch + column);
      if (to.addend) {
        const Values addend = *reinterpret_cast<const Values*>(
            to.addend + (top + row) * to.addend_stride + left + column);
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums.values[i] += static_cast<float>(addend.values[i]);
      }
      Values values;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values.values[i] = static_cast<Out>(sums.values[i]);
      values.StoreTo(to.out + (top + row) * to.stride + left + column);
    }
  }
}

}  // namespace te_jax::portable
