#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/common/cuda_status.h"
#include "cuda/gemm/v1/add.h"

namespace te_jax::v1 {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 4096;

template <typename T>
__global__ void AddKernel(const float* sums, Addend addend, void* out, int64_t rows,
                          int64_t columns) {
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    for (int64_t column = threadIdx.x; column < columns; column += kThreads) {
      const int64_t index = row * columns + column;
      const T value = static_cast<const T*>(addend.data)[row * addend.stride + column];
      static_cast<T*>(out)[index] = sums ? T(sums[index] + static_cast<float>(value)) : value;
    }
  }
}

}  // namespace

Status Add(const float* sums, Addend addend, void* out, int64_t rows, int64_t columns, DType type,
           cudaStream_t stream) {
  const auto kernel = type == DType::kF16    ? AddKernel<__half>
                      : type == DType::kBF16 ? AddKernel<__nv_bfloat16>
                      : type == DType::kF32  ? AddKernel<float>
                                             : AddKernel<double>;
  kernel<<<Min(rows, kMaxBlocks), kThreads, 0, stream>>>(sums, addend, out, rows, columns);
  return ToStatus(cudaGetLastError(), "adding to the V1 grouped GEMM's result");
}

}  // namespace te_jax::v1
