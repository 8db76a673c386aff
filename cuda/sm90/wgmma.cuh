#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cstdint>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>
#include <utility>

#include "cuda/sm90/pipeline.cuh"

namespace te_jax::sm90 {

// One instruction covers a slice of a stage's reduction.
inline constexpr int kSliceSize = 16;
inline constexpr int kSlices = kBlockSize / kSliceSize;

// Which axis of an operand is contiguous: the reduction (K) or the result's (MN).
using Major = cute::SM90::GMMA::Major;

// The CUTLASS type for one of CUDA's 16-bit floats.
template <typename T>
using MmaElement = std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>;

// Addresses an operand in shared memory: 64x64 blocks side by side, with the 128-byte swizzle.
template <Major kMajor>
class Operand {
 public:
  __device__ explicit Operand(const Block* blocks)
      : low_((cute::cast_smem_ptr_to_uint(blocks) & 0x3FFFF) >> 4 | sizeof(Block) >> 4 << 16) {}

  // The operand from block `block` and slice `slice` on.
  __device__ Operand At(int block, int slice) const {
    constexpr int kBlockBytes = sizeof(Block);
    constexpr int kSliceBytes = kSliceSize * (kMajor == Major::K ? 2 : kSwizzleBytes);
    Operand moved = *this;
    moved.low_ += block * (kBlockBytes >> 4) + slice * (kSliceBytes >> 4);
    return moved;
  }

  __device__ uint64_t Descriptor() const {
    constexpr uint64_t kEightRowStride = 8 * kSwizzleBytes >> 4, kSwizzle128 = uint64_t{1} << 62;
    return kSwizzle128 | kEightRowStride << 32 | low_;
  }

 private:
  uint32_t low_;  // The address and the stride between blocks, both in units of 16 bytes.
};

template <typename Instruction, size_t... kIndex>
__device__ __forceinline__ void Issue(uint64_t a, uint64_t b, float* sums, bool add,
                                      std::index_sequence<kIndex...>) {
  Instruction::fma(a, b, sums[kIndex]..., cute::SM90::GMMA::ScaleOut(add));
}

// Starts sums[64 x kN] = a[64 x 16] @ b[16 x kN] + (add ? sums : 0) for the warpgroup, in
// instructions no wider than kMaxN.
template <typename T, int kN, int kMaxN, Major kMajorA, Major kMajorB>
__device__ __forceinline__ void Wgmma(Operand<kMajorA> a, Operand<kMajorB> b, float* sums,
                                      bool add) {
  constexpr int kFirst = Min(kN, kMaxN);
  using Shape = cute::tuple<cute::Int<64>, cute::Int<kFirst>, cute::Int<kSliceSize>>;
  using Instruction = decltype(cute::SM90::GMMA::ss_op_selector<MmaElement<T>, MmaElement<T>, float,
                                                                Shape, kMajorA, kMajorB>());
  Issue<Instruction>(a.Descriptor(), b.Descriptor(), sums, add,
                     std::make_index_sequence<kFirst / 2>());
  if constexpr (kN > kFirst) {
    Wgmma<T, kN - kFirst, kMaxN>(a, b.At(kFirst / kBlockSize, 0), sums + kFirst / 2, add);
  }
}

// The same for e4m3: sums[64 x 64] from a slice of 32 elements.
__device__ __forceinline__ void WgmmaFp8(Operand<Major::K> a, Operand<Major::K> b, float* sums,
                                         bool add) {
  Issue<cute::SM90::GMMA::MMA_64x64x32_F32E4M3E4M3_SS_TN<>>(a.Descriptor(), b.Descriptor(), sums,
                                                            add, std::make_index_sequence<32>());
}

// Keeps the compiler from moving uses of `values` across this point.
template <int kCount>
__device__ __forceinline__ void FenceRegisters(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) cute::warpgroup_fence_operand(value);
}

}  // namespace te_jax::sm90
