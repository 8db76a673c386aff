#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <type_traits>

// The instructions of single warps, on plain arrays of registers.
namespace te_jax::serving {

// Each eight lanes give the rows of one 8x8 matrix in shared memory.
__device__ __forceinline__ void LoadMatrices(const uint4& row, uint32_t (&to)[4]) {
  cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<const cute::uint128_t&>(row), to[0], to[1], to[2],
                                to[3]);
}

__device__ __forceinline__ void LoadTransposedMatrices(const uint4& row, uint32_t (&to)[4]) {
  cute::SM75_U16x8_LDSM_T::copy(reinterpret_cast<const cute::uint128_t&>(row), to[0], to[1], to[2],
                                to[3]);
}

// sums [16, 8] += a [16, 16] @ b [16, 8]
template <typename T>
__device__ __forceinline__ void Mma(const uint32_t (&a)[4], const uint32_t* b, float* sums) {
  using Instruction =
      std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                         cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Instruction::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2], a[3], b[0], b[1], sums[0],
                   sums[1], sums[2], sums[3]);
}

// If it is `wanted`, starts a copy to that address of shared memory: of `from`, or else of zeros.
__device__ __forceinline__ void CopyVector(bool wanted, uint32_t to, const uint4* from,
                                           bool exists) {
  asm volatile(
      "{ .reg .pred wanted, skip; setp.ne.u32 wanted, %0, 0; setp.eq.u32 skip, %3, 0; "
      "@wanted cp.async.cg.shared.global.L2::128B [%1], [%2], 16, skip; }" ::"r"(uint32_t{wanted}),
      "r"(to), "l"(from), "r"(uint32_t{exists})
      : "memory");
}

}  // namespace te_jax::serving
