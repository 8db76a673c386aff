#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <limits>
#include <type_traits>

#include "cc/base/fp8.h"
#include "cuda/common/cuda_status.h"
#include "cuda/common/warp.cuh"
#include "cuda/formats/fp8.h"

// Both kernels read their input once and hold it in registers until its scale is known.
namespace te_jax::fp8 {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;  // Consecutive elements that a thread moves together.
constexpr int kRunsPerBlock = kFp8Block / kRun;
static_assert(kFp8Alignment % kRun == 0);

template <typename T>
struct Run {
  static constexpr int kVectors = kRun * sizeof(T) / sizeof(uint4);
  uint4 vectors[kVectors] = {};

  // Reads the first `count` elements, if any. With `kAligned` that is all of them or none.
  template <bool kAligned>
  __device__ __forceinline__ void Load(const T* source, int64_t count) {
    if constexpr (kAligned) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (count > 0) vectors[i] = __ldg(reinterpret_cast<const uint4*>(source) + i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i < count) reinterpret_cast<T*>(vectors)[i] = source[i];
      }
    }
  }

  __device__ float operator[](int i) const { return reinterpret_cast<const T*>(vectors)[i]; }

  // As bits, which order magnitudes as floats do and put NaN above them all.
  __device__ uint32_t LargestMagnitude() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) largest = max(largest, __float_as_uint((*this)[i]) & 0x7FFFFFFF);
    return largest;
  }
};

// Rounds `element(i) * inverse` for each i of a run.
template <typename Element>
__device__ __forceinline__ uint2 RoundRun(float inverse, Element element) {
  const auto four = [&](int i) {
    return __nv_fp8x4_e4m3(float4{element(i) * inverse, element(i + 1) * inverse,
                                  element(i + 2) * inverse, element(i + 3) * inverse})
        .__x;
  };
  return {four(0), four(4)};
}

// A warp takes consecutive blocks of one token, and a lane two runs, which round to 16 bytes.
constexpr int kPerLane = 2 * kRun;
constexpr int kLanesPerBlock = kFp8Block / kPerLane;
constexpr int kColumnsPerTile = kWarpSize * kPerLane;
constexpr int kTokensPerTile = kThreads / kWarpSize;
static_assert(kFp8Alignment == kPerLane);

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    QuantizeRowsKernel(const QuantizeRows p, const uint32_t column_tiles) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t token =
      int64_t{blockIdx.x / column_tiles} * kTokensPerTile + threadIdx.x / kWarpSize;
  const int64_t column = int64_t{blockIdx.x % column_tiles} * kColumnsPerTile + lane * kPerLane;
  if (token >= p.tokens) return;
  const T* source = static_cast<const T*>(p.x) + token * p.k + column;
  Run<T> low, high;
  low.template Load<kAligned>(source, p.k - column);
  high.template Load<kAligned>(source + kRun, p.k - column - kRun);

  uint32_t largest = max(low.LargestMagnitude(), high.LargestMagnitude());
#pragma unroll
  for (int distance = kLanesPerBlock / 2; distance > 0; distance /= 2) {
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  if (column >= p.k) return;
  const float scale = Fp8Scale(__uint_as_float(largest)), inverse = __frcp_rn(scale);
  const uint2 first = RoundRun(inverse, [&](int i) { return low[i]; });
  const uint2 second = RoundRun(inverse, [&](int i) { return high[i]; });

  const int64_t padded_k = Fp8Padded(p.k);
  const auto store = [&](int64_t row) {
    if (row < 0 || row >= p.rows) return;
    *reinterpret_cast<uint4*>(p.values + row * padded_k + column) = {first.x, first.y, second.x,
                                                                     second.y};
    if (lane % kLanesPerBlock == 0) p.scales[column / kFp8Block * p.rows + row] = scale;
  };
  if (!p.slot_rows) return store(token);
#pragma unroll 4
  for (int32_t slot = 0; slot < p.top_k; ++slot) store(__ldg(p.slot_rows + token * p.top_k + slot));
}

// A thread block takes one block of a matrix, and each thread a square of it. A warp's squares lie
// 4 along N by 8 along K, so that it reads and writes whole sectors in both layouts.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    QuantizeWeightsKernel(const __grid_constant__ QuantizeWeights p, const uint32_t k_blocks,
                          const uint32_t n_blocks) {
  static_assert(kThreads == kRunsPerBlock * kRunsPerBlock);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const uint32_t k_block = blockIdx.x % k_blocks, n_block = blockIdx.x / k_blocks % n_blocks;
  const uint32_t strip = blockIdx.x / k_blocks / n_blocks, part = strip % p.parts;
  const int64_t group = strip / p.parts, in_array = part % p.parts_per_array;
  const QuantizeWeights::Array& array = p.arrays[part / p.parts_per_array];
  const int64_t k = int64_t{k_block} * kFp8Block + (warp / 4 * 8 + lane / 4) * kRun;
  const int64_t n_in_part = int64_t{n_block} * kFp8Block + (warp % 4 * 4 + lane % 4) * kRun;
  const int64_t n = in_array * p.part_size + n_in_part, columns = p.part_size - n_in_part;
  const int64_t width = p.parts_per_array * p.part_size;

  const T* source = static_cast<const T*>(array.matrices) + (group * p.k + k) * width + n;
  Run<T> runs[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    runs[i].template Load<kAligned>(source + i * width, k + i < p.k ? columns : 0);
  }

  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) largest = max(largest, runs[i].LargestMagnitude());
  __shared__ uint32_t largest_of_warp[kThreads / kWarpSize];
  largest = __reduce_max_sync(kAllLanes, largest);
  if (lane == 0) largest_of_warp[warp] = largest;
  __syncthreads();
  largest = __reduce_max_sync(kAllLanes, largest_of_warp[lane % (kThreads / kWarpSize)]);

  const float scale = Fp8Scale(__uint_as_float(largest)), inverse = __frcp_rn(scale);
  if (threadIdx.x == 0 && array.scales) {
    array.scales[((group * p.parts_per_array + in_array) * n_blocks + n_block) * k_blocks +
                 k_block] = scale;
  }
  if (threadIdx.x == 0 && p.transposed_scales) {
    p.transposed_scales[((group * k_blocks + k_block) * p.parts + part) * n_blocks + n_block] =
        scale;
  }
  if (const int64_t padded_k = Fp8Padded(p.k); array.values && k < padded_k) {
    uint8_t* destination = array.values + (group * width + n) * padded_k + k;
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const uint2 values = RoundRun(inverse, [&](int i) { return runs[i][j]; });
      if (j < columns) *reinterpret_cast<uint2*>(destination + j * padded_k) = values;
    }
  }
  if (const int64_t padded = Fp8PaddedPart(p.part_size, p.parts);
      p.transposed_values && n_in_part < padded) {
    uint8_t* destination =
        p.transposed_values + ((group * p.k + k) * p.parts + part) * padded + n_in_part;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const uint2 values = RoundRun(inverse, [&](int j) { return runs[i][j]; });
      if (k + i < p.k) *reinterpret_cast<uint2*>(destination + i * p.parts * padded) = values;
    }
  }
}

// Calls `launch(element, aligned)`, whose arguments' types choose the kernel. Loads are aligned if
// the inputs' `addresses`, joined by OR, are and rows break only at multiples of `width`.
template <typename Launcher>
Status Dispatch(DType type, uintptr_t addresses, int64_t width, int64_t blocks, Launcher launch) {
  if (blocks == 0) return Status::Ok();
  if (type == DType::kF64) return Status::InvalidArgument("F64 cannot be quantised to FP8");
  if (blocks > std::numeric_limits<int32_t>::max()) {
    return Status::InvalidArgument("the array to quantise is too large for one launch");
  }
  const auto with_type = [&](auto aligned) {
    if (type == DType::kBF16) return launch(__nv_bfloat16{}, aligned);
    if (type == DType::kF16) return launch(__half{}, aligned);
    return launch(float{}, aligned);
  };
  if (width % kRun == 0 && addresses % sizeof(uint4) == 0) {
    with_type(std::true_type{});
  } else {
    with_type(std::false_type{});
  }
  return ToStatus(cudaGetLastError(), "launching the FP8 quantiser");
}

}  // namespace

Status Launch(const QuantizeRows& p, cudaStream_t stream) {
  const int64_t token_tiles = CeilDiv<int64_t>(p.tokens, kTokensPerTile);
  const int64_t column_tiles = CeilDiv<int64_t>(p.k, kColumnsPerTile);
  const int64_t blocks = token_tiles * column_tiles;
  return Dispatch(p.type, uintptr_t(p.x), p.k, blocks, [&](auto element, auto aligned) {
    QuantizeRowsKernel<decltype(element), decltype(aligned)::value>
        <<<blocks, kThreads, 0, stream>>>(p, column_tiles);
  });
}

Status Launch(const QuantizeWeights& p, cudaStream_t stream) {
  const int64_t k_blocks = Fp8Blocks(p.k);
  const int64_t n_blocks = Fp8Blocks(p.part_size);
  const int64_t blocks = p.groups * p.parts * n_blocks * k_blocks;
  const uintptr_t addresses = uintptr_t(p.arrays[0].matrices) | uintptr_t(p.arrays[1].matrices);
  return Dispatch(p.type, addresses, p.part_size, blocks, [&](auto element, auto aligned) {
    QuantizeWeightsKernel<decltype(element), decltype(aligned)::value>
        <<<blocks, kThreads, 0, stream>>>(p, k_blocks, n_blocks);
  });
}

}  // namespace te_jax::fp8
