#include "cuda/common/cuda_status.h"
#include "cuda/v1/repeat_row.h"

namespace te_jax::v1 {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 4096;

// Every type is a whole number of 16-bit words.
__global__ void RepeatRowKernel(const uint16_t* row, uint16_t* out, int64_t rows, int64_t words) {
  for (int64_t r = blockIdx.x; r < rows; r += gridDim.x) {
    for (int64_t i = threadIdx.x; i < words; i += kThreads) out[r * words + i] = row[i];
  }
}

}  // namespace

Status RepeatRow(const void* row, void* out, int64_t rows, int64_t columns, DType type,
                 cudaStream_t stream) {
  RepeatRowKernel<<<Min(rows, kMaxBlocks), kThreads, 0, stream>>>(
      static_cast<const uint16_t*>(row), static_cast<uint16_t*>(out), rows,
      columns * SizeOf(type) / sizeof(uint16_t));
  return ToStatus(cudaGetLastError(), "copying the bias");
}

}  // namespace te_jax::v1
