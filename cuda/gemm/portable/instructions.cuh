#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

// The SM80 instructions that the portable kernels use. Shared memory is addressed by 32-bit offset.
namespace te_jax::portable {

// Copies 16 bytes, or writes 16 zero bytes and reads nothing.
__device__ __forceinline__ void CopyAsync(uint32_t destination, const void* source, bool read) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
               "l"(source), "r"(read ? 16 : 0));
}

__device__ __forceinline__ void CommitCopies() { asm volatile("cp.async.commit_group;"); }

template <int kStillPending>
__device__ __forceinline__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

__device__ __forceinline__ void StoreShared(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word));
}

__device__ __forceinline__ uint32_t LoadShared(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

// Loads four matrices of eight 16-byte rows. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTranspose>
__device__ __forceinline__ void LoadMatrices(uint32_t address, uint32_t (&words)[4]) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  }
}

// Left alone, the tensor cores would truncate, and every product would shrink.
__device__ __forceinline__ uint32_t RoundToTf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

#define TE_MMA(shape, type)                                                      \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type           \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// Adds a product that is 32 bytes deep to a 16x8 tile.
template <typename T>
__device__ __forceinline__ void MultiplyAdd(const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                            float (&sum)[4]) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    TE_MMA("m16n8k16", "bf16");
  } else if constexpr (std::is_same_v<T, __half>) {
    TE_MMA("m16n8k16", "f16");
  } else {
    TE_MMA("m16n8k8", "tf32");
  }
}

#undef TE_MMA

}  // namespace te_jax::portable
