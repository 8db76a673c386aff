#include <cstdint>

#include "cuda/common/cuda_status.h"
#include "cuda/common/warp.cuh"
#include "cuda/ep/ep.h"

// A warp reads a piece of a row once and writes it to every target. Gathering in the order of the
// output would read each token again for each rank, and the tokens do not fit in L2.
namespace te_jax::ep {
namespace {

constexpr int kWarps = 8;
constexpr int kWordsPerThread = 4;
constexpr int kWordsPerPiece = kWarpSize * kWordsPerThread;
constexpr int64_t kMaxBlocks = INT32_MAX;

template <typename Word>
__global__ void __launch_bounds__(kWarps* kWarpSize) EpPackKernel(Pack pack) {
  const int64_t row_words = pack.row_bytes / sizeof(Word);
  const int64_t row_pieces = CeilDiv<int64_t>(row_words, kWordsPerPiece);
  const int64_t piece = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const int64_t i = piece / row_pieces;
  if (i >= pack.count) return;
  const int64_t source = pack.Source(i);
  if (source < 0) return;

  const int64_t first = (piece - i * row_pieces) * kWordsPerPiece + threadIdx.x % kWarpSize;
  const int64_t left = row_words - first;
  const Word* in = static_cast<const Word*>(pack.in) + source * row_words + first;
  Word words[kWordsPerThread];
#pragma unroll
  for (int w = 0; w < kWordsPerThread; ++w) {
    if (w * kWarpSize < left) words[w] = __ldcs(in + w * kWarpSize);
  }

  for (int copy = 0; copy < pack.copies; ++copy) {
    const int64_t target = pack.Target(i, copy);
    if (target < 0) continue;
    Word* out = static_cast<Word*>(pack.out) + target * row_words + first;
#pragma unroll
    for (int w = 0; w < kWordsPerThread; ++w) {
      if (w * kWarpSize < left) out[w * kWarpSize] = words[w];
    }
  }
}

template <typename Word>
Status LaunchWith(const Pack& pack, cudaStream_t stream) {
  const int64_t row_pieces = CeilDiv<int64_t>(pack.row_bytes / sizeof(Word), kWordsPerPiece);
  const int64_t blocks = CeilDiv<int64_t>(pack.count * row_pieces, kWarps);
  if (blocks == 0) return Status::Ok();
  if (blocks > kMaxBlocks) return Status::InvalidArgument("too many bytes to pack in one call");
  EpPackKernel<Word><<<blocks, kWarps * kWarpSize, 0, stream>>>(pack);
  return ToStatus(cudaGetLastError(), "EpPackKernel");
}

}  // namespace

Status Launch(const Pack& pack, cudaStream_t stream) {
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(pack.in) | reinterpret_cast<uintptr_t>(pack.out) | pack.row_bytes;
  if (addresses % 16 == 0) return LaunchWith<uint4>(pack, stream);
  if (addresses % 4 == 0) return LaunchWith<uint32_t>(pack, stream);
  if (addresses % 2 == 0) return LaunchWith<uint16_t>(pack, stream);
  return LaunchWith<uint8_t>(pack, stream);
}

}  // namespace te_jax::ep
