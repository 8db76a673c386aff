#include <cuda_fp8.h>

#include <cstdint>
#include <utility>

#include "cc/base/fp8.h"
#include "cuda/common/elements.cuh"
#include "cuda/serving/kernel.cuh"

namespace te_jax::serving {
namespace {

// FP8 weights. Rows arrive in 16 bits and the math warps round them, as the general path does in
// kernels of its own: with so few rows, doing it again for each tile costs less than a launch.
template <typename T, int kRows>
struct Fp8Weights {
  using Element = T;
  using S = Shape<kRows>;
  static constexpr bool kIsTransposed = false, kTakesUpdate = false, kHasHelpers = false;
  static constexpr int kDepth = kFp8Block;
  static constexpr int kMostBlocks = 2;
  static constexpr int kHeightStep = kRowTileStep;

  struct Stage {
    Block strips[2];
    Rows<kRows> rows[2];
  };
  // A step's rounded rows stay until every warp has begun the step after the next.
  struct Spare {
    Rows<kRows> rounded[2];
    float row_scales[2][kRows];
    float2 strip_scales[kMostStages];
  };

  __device__ static int Offset(int warp, int strip) { return strip * kStripColumns + 16 * warp; }

  __device__ static void Load(const Product& p, const Work& work, int step, Stage& stage,
                              Spare& spare, const Cursor<Stage>& ring) {
    const int blocks = CeilDiv(p.width, kFp8Block), steps = CeilDiv(p.depth, kFp8Block);
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const Matrices& m = p.problem.matrices[strip];
      const int64_t block =
          int64_t{work.group} * m.parts * blocks + work.Column<S>(p, 0, strip) / kFp8Block;
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                       cute::cast_smem_ptr_to_uint(&spare.strip_scales[ring.slot()]) + 4 * strip),
                   "l"(static_cast<const float*>(m.scales) + block * steps + step)
                   : "memory");
    }
    // This adds an arrival to those that the barrier awaits, so it must come before the other.
    cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<const uint64_t*>(&ring.Full()));
    ring.Full().arrive_and_expect_tx(sizeof(stage.strips));
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      LoadBox<S>(p.value_maps[strip], ring.Full(), &stage.strips[strip], step * kDepth,
                 work.Column<S>(p, 0, strip), work.group);
    }
  }

  template <int kHeight>
  __device__ __forceinline__ static void Multiply(Cursor<Stage>& ring, Spare& spare, int steps, int,
                                                  Sums<kRows>& sums) {
    using Instruction = decltype(cute::SM90::GMMA::ss_op_selector<
                                 cute::float_e4m3_t, cute::float_e4m3_t, float,
                                 cute::tuple<cute::Int<64>, cute::Int<kHeight>, cute::Int<32>>>());
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.Advance()) {
      const Stage& stage = ring.WaitFull();
      Rows<kRows>& rounded = spare.rounded[step % 2];
      float* row_scales = spare.row_scales[step % 2];
      Round<kHeight>(stage, rounded, row_scales);
      cutlass::arch::fence_view_async_shared();
      SyncWarpgroup<S>(0);

      float terms[2][kHeight / 2];
      const Operand<Major::K> strips(stage.strips);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2 * sm90::kSlices; ++i) {
        sm90::Issue<Instruction>(strips.At(i % 2, i / 2).Descriptor(),
                                 rounded.Slice(i / 2).Descriptor(), terms[i % 2], i >= 2,
                                 std::make_index_sequence<kHeight / 2>());
      }
      cute::warpgroup_commit_batch();
      const float2 strip_scales = spare.strip_scales[ring.slot()];
      cute::warpgroup_wait<0>();
      for (auto& strip : terms) sm90::FenceRegisters(strip);
      ring.Release(ring.slot());
#pragma unroll
      for (int i = 0; i < kHeight / 2; ++i) {
        const float scale = row_scales[i / 4 * 8 + Lane() % 4 * 2 + i % 2];
        sums[0][i] += terms[0][i] * (scale * strip_scales.x);
        sums[1][i] += terms[1][i] * (scale * strip_scales.y);
      }
    }
  }

 private:
  // Eight lanes round a row, 16 elements each.
  template <int kHeight>
  __device__ __forceinline__ static void Round(const Stage& stage, Rows<kRows>& rounded,
                                               float* scales) {
    const int part = Lane() % 8;
#pragma unroll
    for (int top = 0; top < kHeight; top += kWarpgroupSize / 8) {
      const int row = top + threadIdx.x / 8;
      const Vector* source = stage.rows[part / 4].vectors[row];
      const Vector a = source[Swizzle(row, part % 4 * 2)];
      const Vector b = source[Swizzle(row, part % 4 * 2 + 1)];
      const uint32_t pairs[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      // Magnitudes order like their bits, with NaN last.
      uint32_t largest = 0;
#pragma unroll
      for (const uint32_t pair : pairs) largest = __vmaxu2(largest, pair & 0x7FFF7FFF);
#pragma unroll
      for (int distance = 1; distance < 8; distance *= 2) {
        largest = __vmaxu2(largest, __shfl_xor_sync(kAllLanes, largest, distance));
      }
      const float scale = Fp8Scale(Unpack<T>(Max(largest & 0xFFFF, largest >> 16)).x);
      const float inverse = InverseOfScale(scale);
      uint32_t words[4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float2 pair = Unpack<T>(pairs[i]);
        const uint32_t bytes = __nv_cvt_float2_to_fp8x2({pair.x * inverse, pair.y * inverse},
                                                        __NV_SATFINITE, __NV_E4M3);
        words[i / 2] |= bytes << 16 * (i % 2);
      }
      rounded.vectors[row][Swizzle(row, part)] = {words[0], words[1], words[2], words[3]};
      if (part == 0) scales[row] = scale;
    }
  }
};

// Not in the lambda below, where clang would instantiate the kernel before nvcc's stub for it.
template <typename T>
Kernel KernelForTile(int tile_rows) {
  if (tile_rows == kShortTile) return KernelOf<Fp8Weights<T, kShortTile>>();
  if (tile_rows == kMediumTile) return KernelOf<Fp8Weights<T, kMediumTile>>();
  return {};
}

}  // namespace

Kernel Fp8Kernel(DType type, int tile_rows) {
  return WithElementType(type, [&](auto x) { return KernelForTile<decltype(x)>(tile_rows); });
}

}  // namespace te_jax::serving
