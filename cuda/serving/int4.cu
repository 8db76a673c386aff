#include "cuda/serving/four_bit.cuh"

namespace te_jax::serving {
namespace {

template <typename Scale_>
struct Int4 {
  using Stored = uint16_t;
  using Scale = Scale_;
  static constexpr uint32_t kLargeBits = 0;

  template <typename T, bool>
  __device__ static uint32_t Weights(uint32_t word, int j, uint32_t scales) {
    constexpr uint32_t kZero = four_bit::BiasedInt4Pair(0x00010001 * four_bit::kInt4Offset, 0);
    uint32_t values;
    asm("sub.rn.bf16x2 %0, %1, %2;"
        : "=r"(values)
        : "r"(four_bit::BiasedInt4Pair(word, j)), "r"(kZero));
    if constexpr (std::is_same_v<T, Scale> && std::is_same_v<T, __nv_bfloat16>) {
      return MultiplyBf16(values, scales);
    } else {
      const float2 v = Unpack<__nv_bfloat16>(values), s = Unpack<Scale>(scales);
      return Pack<T>(v.x * s.x, v.y * s.y);
    }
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
