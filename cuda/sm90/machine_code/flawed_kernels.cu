// Kernels with one flaw each, to show that machine_code_test.py can fail. They are never run.
#include <cstdint>

namespace {

__device__ __forceinline__ void Begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void Wgmma(uint64_t operands, float (&sums)[4]) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "l"(operands));
}

__device__ __forceinline__ void End() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Each step is a batch of two wgmma with `between(sums)` in the middle.
template <typename Operands, typename Between>
__device__ __forceinline__ void Mainloop(int steps, float4* out, Operands operands,
                                         Between between) {
  float sums[4] = {out->x, out->y, out->z, out->w};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    Begin();
    Wgmma(operands(step), sums);
    between(sums);
    Wgmma(operands(step) + 2, sums);
    End();
  }
  out[threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
}

}  // namespace

extern "C" {

__global__ void Sound(int steps, float4* out) {
  Mainloop(steps, out, [](int step) { return step; }, [](float*) {});
}

// It reads a sum that is still being computed.
__global__ void Serialised(int steps, float4* out) {
  Mainloop(steps, out, [](int step) { return step; }, [](float* sums) { sums[0] *= sums[1]; });
}

// Its descriptors come from a register that might differ between lanes.
__global__ void NotUniform(int steps, float4* out) {
  Mainloop(steps, out, [](int step) { return step + threadIdx.x / 128; }, [](float*) {});
}

// It holds 64 values in 32 registers.
__global__ void __maxnreg__(32) Spills(volatile float* memory) {
  float values[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) values[i] = memory[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) memory[i] = values[63 - i];
}

}  // extern "C"
