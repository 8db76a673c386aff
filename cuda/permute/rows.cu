#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "cuda/common/cuda_status.h"
#include "cuda/common/warp.cuh"
#include "cuda/permute/permute.h"

// These kernels only stream memory, so what matters is to have many 16-byte loads in flight.
namespace te_jax::permute {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorBytes = 16;

// `kCount` consecutive elements of a row, loaded and stored as one word.
template <typename T, int kCount>
struct Vector {
  using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
  static constexpr int kSize = kCount;

  std::conditional_t<kCount == 1, T, uint4> word;

  __device__ Wide Get(int i) const {
    return static_cast<Wide>(reinterpret_cast<const T*>(this)[i]);
  }
  __device__ void Set(int i, Wide value) { reinterpret_cast<T*>(this)[i] = static_cast<T>(value); }
};

// A thread makes `kColumns` vectors of one output row, and loads `kTerms` terms of each at a time.
template <typename V, int kTerms, int kColumns, typename Problem>
__global__ void __launch_bounds__(kThreads) SumRowsKernel(Problem problem) {
  using Wide = typename V::Wide;
  const uint32_t width = problem.width / V::kSize, stride = CeilDiv<uint32_t>(width, kColumns);
  const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint32_t output = thread / stride, column = thread % stride;
  if (output >= problem.Outputs()) return;
  const auto in_row = [&](int c) { return c == 0 || column + c * stride < width; };
  const auto index = [&](uint32_t row, int c) {
    return uint64_t{row} * width + (column + c * stride);
  };

  // Starting from -0 makes a single unweighted term an exact copy.
  Wide sums[kColumns][V::kSize];
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    const bool add = problem.initial && in_row(c);
    const V initial = add ? static_cast<const V*>(problem.initial)[index(output, c)] : V{};
#pragma unroll
    for (int i = 0; i < V::kSize; ++i) sums[c][i] = add ? initial.Get(i) : -Wide{0};
  }

  for (int32_t first = 0; first < problem.Terms(); first += kTerms) {
    RowTerm terms[kTerms];
#pragma unroll
    for (int j = 0; j < kTerms; ++j) {
      terms[j] = first + j < problem.Terms() ? problem.Term(output, first + j) : RowTerm{-1, 0};
    }
    V values[kTerms][kColumns];
    Wide weights[kTerms];
#pragma unroll
    for (int j = 0; j < kTerms; ++j) {
      const bool used = terms[j].row >= 0;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        values[j][c] = {};
        if (used && in_row(c)) {
          values[j][c] = static_cast<const V*>(problem.in)[index(terms[j].row, c)];
        }
      }
      weights[j] = 1;
      if (used && problem.weights) {
        weights[j] = static_cast<const Wide*>(problem.weights)[terms[j].slot];
      }
    }
#pragma unroll
    for (int j = 0; j < kTerms; ++j) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
#pragma unroll
        for (int i = 0; i < V::kSize; ++i) sums[c][i] += weights[j] * values[j][c].Get(i);
      }
    }
  }

#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    V result;
#pragma unroll
    for (int i = 0; i < V::kSize; ++i) result.Set(i, sums[c][i]);
    if (in_row(c)) static_cast<V*>(problem.out)[index(output, c)] = result;
  }
}

// A warp for each slot. A token's slots are neighbours, so its row of `x` comes from cache.
template <typename V>
__global__ void __launch_bounds__(kThreads) SlotDotsKernel(SlotDots dots) {
  using Wide = typename V::Wide;
  const int64_t slot = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  if (slot >= dots.tokens * dots.top_k) return;
  const int32_t row = dots.slot_rows[slot], lane = threadIdx.x % kWarpSize;
  const int64_t width = dots.width / V::kSize;
  Wide sum = 0;
  if (row >= 0 && row < dots.rows) {
    const V* sorted = static_cast<const V*>(dots.sorted) + row * width;
    const V* token = static_cast<const V*>(dots.x) + slot / dots.top_k * width;
#pragma unroll 4
    for (int64_t column = lane; column < width; column += kWarpSize) {
      const V a = sorted[column], b = token[column];
#pragma unroll
      for (int i = 0; i < V::kSize; ++i) sum += a.Get(i) * b.Get(i);
    }
  }
  sum = WarpSum(sum);
  if (lane == 0) static_cast<Wide*>(dots.out)[slot] = sum;
}

template <typename Problem>
Status LaunchThreads(void (*kernel)(Problem), int64_t threads, const Problem& problem,
                     cudaStream_t stream) {
  if (threads == 0) return Status::Ok();
  kernel<<<CeilDiv<int64_t>(threads, kThreads), kThreads, 0, stream>>>(problem);
  return ToStatus(cudaGetLastError(), "a row kernel");
}

template <typename V, int kTerms, int kColumns, typename Problem>
Status LaunchSum(const Problem& problem, cudaStream_t stream) {
  if (problem.width > INT32_MAX) return Status::InvalidArgument("rows must be narrower than 2^31");
  const int64_t threads = problem.Outputs() * CeilDiv<int64_t>(problem.width / V::kSize, kColumns);
  return LaunchThreads(SumRowsKernel<V, kTerms, kColumns, Problem>, threads, problem, stream);
}

// Calls `function` with a value of the widest vector in which every row of `arrays` is aligned.
template <typename Function>
Status WithVector(DType type, int64_t width, std::initializer_list<const void*> arrays,
                  Function function) {
  uintptr_t offsets = width * SizeOf(type);
  for (const void* array : arrays) offsets |= reinterpret_cast<uintptr_t>(array);
  const auto with_element = [&](auto element) {
    using T = decltype(element);
    if (offsets % kVectorBytes != 0) return function(Vector<T, 1>{});
    return function(Vector<T, kVectorBytes / sizeof(T)>{});
  };
  if (type == DType::kF16) return with_element(__half{});
  if (type == DType::kBF16) return with_element(__nv_bfloat16{});
  return type == DType::kF32 ? with_element(float{}) : with_element(double{});
}

}  // namespace

Status Launch(const GatherRows& gather, cudaStream_t stream) {
  return WithVector(gather.type, gather.width, {gather.in, gather.out},
                    [&](auto vector) { return LaunchSum<decltype(vector), 1, 4>(gather, stream); });
}

Status Launch(const SumSlots& sum, cudaStream_t stream) {
  return WithVector(sum.type, sum.width, {sum.in, sum.initial, sum.out}, [&](auto vector) {
    using V = decltype(vector);
    if (sum.top_k == 1) return LaunchSum<V, 1, 4>(sum, stream);
    return sum.top_k <= 2 ? LaunchSum<V, 2, 2>(sum, stream) : LaunchSum<V, 8, 1>(sum, stream);
  });
}

Status Launch(const SlotDots& dots, cudaStream_t stream) {
  const int64_t threads = int64_t{dots.tokens} * dots.top_k * kWarpSize;
  return WithVector(dots.type, dots.width, {dots.sorted, dots.x}, [&](auto vector) {
    return LaunchThreads(SlotDotsKernel<decltype(vector)>, threads, dots, stream);
  });
}

}  // namespace te_jax::permute
