#include "cuda/serving/four_bit.cuh"

namespace te_jax::serving {
namespace {

// An e8m0 is the exponent of a bf16. The greatest, a NaN, becomes an infinity.
struct Mxfp4 {
  using Stored = uint8_t;
  using Scale = __nv_bfloat16;

  __device__ static uint32_t Values(uint32_t word, int j) {
    constexpr uint32_t kTwoTo126 = 0x7E807E80;
    return MultiplyBf16(four_bit::TinyE2m1Pair(word, j), kTwoTo126);
  }
  __device__ static uint32_t Twice(uint32_t scale) { return scale * 0x00800080; }
  __device__ static uint32_t Two(const Stored* scales) {
    return __byte_perm(*reinterpret_cast<const uint16_t*>(scales), 0, 0x4140) << 7;
  }
};

}  // namespace

Kernel Mxfp4Kernel(DType type, int tile_rows, bool transposed) {
  return WithElementType(
      type, [&](auto x) { return FourBitKernel<Mxfp4, decltype(x)>(tile_rows, transposed); });
}

}  // namespace te_jax::serving
