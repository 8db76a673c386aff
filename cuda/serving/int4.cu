#include "cuda/serving/four_bit.cuh"

namespace te_jax::serving {
namespace {

template <typename Scale_>
struct Int4 {
  using Stored = uint16_t;
  using Scale = Scale_;

  __device__ static uint32_t Values(uint32_t word, int j) {
    constexpr uint32_t kZero = four_bit::BiasedInt4Pair(0x00010001 * four_bit::kInt4Offset, 0);
    uint32_t values;
    asm("sub.rn.bf16x2 %0, %1, %2;"
        : "=r"(values)
        : "r"(four_bit::BiasedInt4Pair(word, j)), "r"(kZero));
    return values;
  }
  __device__ static uint32_t Twice(uint32_t scale) { return scale * 0x00010001; }
  __device__ static uint32_t Two(const Stored* scales) {
    return *reinterpret_cast<const uint32_t*>(scales);
  }
};

}  // namespace

Kernel Int4Kernel(DType type, DType scale_type, int tile_rows, bool transposed) {
  return WithElementType(type, [&](auto x) {
    return WithElementType(scale_type, [&](auto scale) {
      return FourBitKernel<Int4<decltype(scale)>, decltype(x)>(tile_rows, transposed);
    });
  });
}

}  // namespace te_jax::serving
