#include "cuda/serving/four_bit.cuh"

namespace te_jax::serving {
namespace {

// An e8m0 is the exponent of a bf16. The greatest, a NaN, becomes an infinity.
//
// A value comes out of its word 2^126 times too small, so the scales' exponents are raised by 126.
// That leaves a bf16 only if the scale is small, as those of real weights are.
struct Mxfp4 {
  using Stored = uint8_t;
  using Scale = __nv_bfloat16;
  static constexpr uint32_t kLargeBits = 0x80808080;
  static constexpr uint32_t kExponents = 0x00800080, kRaise = 126 * kExponents;

  template <typename T, bool kSmall>
  __device__ static uint32_t Weights(uint32_t word, int j, uint32_t scales) {
    constexpr uint32_t kOnes = 127 * kExponents + kRaise;
    uint32_t weights = four_bit::TinyE2m1Pair(word, j);
    weights = MultiplyBf16(weights, kSmall ? scales : __vminu2(scales, kOnes));
    if constexpr (!kSmall) weights = MultiplyBf16(weights, __vmaxu2(scales, kOnes) - kRaise);
    if constexpr (std::is_same_v<T, __nv_bfloat16>) return weights;
    const float2 wide = Unpack<__nv_bfloat16>(weights);
    return Pack<T>(wide.x, wide.y);
  }
  __device__ static uint32_t Twice(uint32_t scale) { return scale * kExponents + kRaise; }
  __device__ static uint32_t Two(const Stored* scales) {
    return (__byte_perm(*reinterpret_cast<const uint16_t*>(scales), 0, 0x4140) << 7) + kRaise;
  }
};

}  // namespace

Kernel Mxfp4Kernel(DType type, int tile_rows, bool transposed) {
  return WithElementType(
      type, [&](auto x) { return FourBitKernel<Mxfp4, decltype(x)>(tile_rows, transposed); });
}

}  // namespace te_jax::serving
