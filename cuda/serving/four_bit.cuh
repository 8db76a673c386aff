#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <type_traits>
#include <utility>

#include "cc/base/serving/four_bit.h"
#include "cuda/common/elements.cuh"
#include "cuda/serving/kernel.cuh"

// 4-bit weights, which the math warps widen in registers. A `Format` provides:
//
//   Stored, Scale     the type of a scale in memory, and the 16-bit one that holds its value
//   Values(word, j)   two of a word's values, as bf16
//   Twice(scale)      a scale in both halves of a register
//   Two(address)      two neighbouring scales in the halves of a register
namespace te_jax::serving {

__device__ __forceinline__ uint32_t MultiplyBf16(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

template <typename Format, typename T, int kRows, bool kTransposed>
struct FourBitWeights {
  using Element = T;
  using S = Shape<kRows>;
  using Stored = typename Format::Stored;
  // Otherwise the values go through fp32, so that they too are rounded once.
  static constexpr bool kInBf16 =
      std::is_same_v<T, __nv_bfloat16> && std::is_same_v<typename Format::Scale, __nv_bfloat16>;
  static constexpr int kDepth = kRows == kShortTile ? 128 : 64;
  static constexpr int kMostBlocks = S::kIsTall ? 1 : kRows == kShortTile ? 4 : 3;
  // Each height is a copy of the mainloop, which the rarer types do not repay.
  static constexpr int kHeightStep = !kInBf16 ? Min(kRows, 64) : S::kIsTall ? kRowTileStep : 8;

  // A warpgroup has a box for each strip, or transposed, one with a group of K for each warp.
  static constexpr int kBoxes = kTransposed ? 1 : 2;
  static constexpr int kGroups = kTransposed ? kWarpgroupWarps : kDepth / four_bit::kGroup;
  static_assert(!kTransposed || kDepth == kStripColumns);

  struct Stage {
    Rows<kRows> rows[kDepth / 64];
    Vector words[S::kWarpgroups][kBoxes][kGroups][kStripColumns];
    Stored scales[S::kWarpgroups][kBoxes][kGroups][kStripColumns];
  };
  struct Spare {};

  __device__ static int Offset(int warp, int strip) {
    return kTransposed ? four_bit::kGroup * warp + 16 * strip : strip * kStripColumns + 16 * warp;
  }

  __device__ static void Load(const Product& p, const Work& work, int step, Stage& stage, Spare&,
                              const Cursor<Stage>& ring) {
    ring.Full().arrive_and_expect_tx(sizeof(stage.words) + sizeof(stage.scales));
#pragma unroll
    for (int i = 0; i < S::kWarpgroups * kBoxes; ++i) {
      const int warpgroup = i / kBoxes, box = i % kBoxes;
      const int column = work.Column<S>(p, warpgroup, box);
      const int n = kTransposed ? step * kDepth : column;
      const int group = (kTransposed ? column : step * kDepth) / four_bit::kGroup;
      LoadBox<S>(p.value_maps[box], ring.Full(), stage.words[warpgroup][box], four_bit::kWords * n,
                 group, work.group);
      LoadBox<S>(p.scale_maps[box], ring.Full(), stage.scales[warpgroup][box], n, group,
                 work.group);
    }
  }

  template <int kHeight>
  __device__ __forceinline__ static void Multiply(Cursor<Stage>& ring, Spare&, int steps, int warp,
                                                  Sums<kRows>& sums) {
    if constexpr (S::kIsTall) {
      MultiplyAsWarpgroup<kHeight>(ring, steps, warp, sums);
    } else {
      MultiplyAsWarp<kHeight>(ring, steps, warp, sums);
    }
  }

 private:
  // A batch is 32 elements of the reduction.
  static constexpr int kBatches = kDepth / four_bit::kGroup;

  // With few rows the widening takes most of the time, and mma holds it up less than wgmma does.
  // The two give the same bits.
  template <int kHeight>
  __device__ __forceinline__ static void MultiplyAsWarp(Cursor<Stage>& ring, int steps, int warp,
                                                        Sums<kRows>& sums) {
    using Instruction =
        std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                           cute::SM80_16x8x16_F32BF16BF16F32_TN>;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.Advance()) {
      const Stage& stage = ring.WaitFull();
#pragma unroll
      for (int index = 0; index < kBatches; ++index) {
        uint32_t pairs[4][4];
        Widen(Read(stage, warp, index), pairs);
#pragma unroll
        for (int top = 0; top < kHeight; top += 8) {
          const int row = top + Lane() % 8, vector = index % 2 * 4 + Lane() / 8;
          uint32_t b[4];
          cute::SM75_U32x4_LDSM_N::copy(
              reinterpret_cast<const cute::uint128_t&>(
                  stage.rows[index / 2].vectors[row][Swizzle(row, vector)]),
              b[0], b[1], b[2], b[3]);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int strip = i % 2, k = i / 2 * 2;
            const uint32_t *low = pairs[2 * strip], *high = pairs[2 * strip + 1];
            float* s = sums[strip] + top / 2;
            Instruction::fma(s[0], s[1], s[2], s[3], low[k], high[k], low[k + 1], high[k + 1], b[k],
                             b[k + 1], s[0], s[1], s[2], s[3]);
          }
        }
      }
      ring.Release(ring.slot());
    }
  }

  // One batch is widened while the one before is multiplied.
  template <int kHeight>
  __device__ __forceinline__ static void MultiplyAsWarpgroup(Cursor<Stage>& ring, int steps,
                                                             int warp, Sums<kRows>& sums) {
    uint32_t pairs[2][4][4];
    const Stage* stage = &ring.WaitFull();
    Widen(Read(*stage, warp, 0), pairs[0]);
    for (auto& strip : sums) sm90::FenceRegisters(strip);
#pragma unroll 1
    for (int step = 1; step <= steps; ++step) {
      const int slot = ring.slot();
      ring.Advance();
#pragma unroll
      for (int index = 0; index < kBatches; ++index) {
        const Rows<kRows>& rows = stage->rows[index / 2];
        Batch next;
        if (index + 1 < kBatches) next = Read(*stage, warp, index + 1);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int strip = i % 2, slice = i / 2;
          Issue<kHeight>(pairs[index % 2], strip, slice, rows.Slice(index % 2 * 2 + slice),
                         sums[strip], std::make_index_sequence<kHeight / 2>());
        }
        cute::warpgroup_commit_batch();
        if (index + 1 == kBatches) {
          if (step == steps) break;
          stage = &ring.WaitFull();
          next = Read(*stage, warp, 0);
        }
        if (index > 0) cute::warpgroup_wait<1>();
        Widen(next, pairs[(index + 1) % 2]);
      }
      // With a batch in flight round the loop, ptxas runs out of registers and serialises them all.
      cute::warpgroup_wait<0>();
      ring.Release(slot);
    }
    for (auto& strip : sums) sm90::FenceRegisters(strip);
  }

  // Word i has the thread's weights of 8 of the warp's columns, or transposed, of 8 elements of the
  // reduction. Its pair j has the same of the other axis.
  struct Batch {
    uint32_t words[4];
    uint32_t scales[4];
  };

  __device__ __forceinline__ static Batch Read(const Stage& stage, int warp, int index) {
    const auto& words = stage.words[warp / kWarpgroupWarps];
    const auto& scales = stage.scales[warp / kWarpgroupWarps];
    const int own = warp % kWarpgroupWarps;
    Batch b;
    const auto load = [&](auto instruction, const Vector& row) TE_INLINE {
      instruction.copy(reinterpret_cast<const cute::uint128_t&>(row), b.words[0], b.words[1],
                       b.words[2], b.words[3]);
    };
    if constexpr (kTransposed) {
      load(cute::SM75_U16x8_LDSM_T(), words[0][own][32 * index + Lane()]);
    } else {
      load(cute::SM75_U32x4_LDSM_N(), words[Lane() / 16][index][16 * own + Lane() % 16]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kTransposed) {
        b.scales[i] = Format::Two(&scales[0][own][32 * index + 8 * i + Lane() % 4 * 2]);
      } else {
        b.scales[i] = Format::Twice(scales[i / 2][index][16 * own + i % 2 * 8 + Lane() / 4]);
      }
    }
    return b;
  }

  __device__ __forceinline__ static void Widen(const Batch& batch, uint32_t (&pairs)[4][4]) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      uint32_t& pair = pairs[i / 4][i % 4];
      pair = Scaled(Format::Values(batch.words[i / 4], i % 4), batch.scales[i / 4]);
    }
  }

  __device__ __forceinline__ static uint32_t Scaled(uint32_t values, uint32_t scales) {
    if constexpr (kInBf16) {
      return MultiplyBf16(values, scales);
    } else {
      const float2 v = Unpack<__nv_bfloat16>(values), s = Unpack<typename Format::Scale>(scales);
      return Pack<T>(v.x * s.x, v.y * s.y);
    }
  }

  template <int kHeight, size_t... kIndex>
  __device__ __forceinline__ static void Issue(const uint32_t (&pairs)[4][4], int strip, int slice,
                                               Operand<Major::K> rows, float* sums,
                                               std::index_sequence<kIndex...>) {
    using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<
                                 sm90::MmaElement<T>, sm90::MmaElement<T>, float,
                                 cute::tuple<cute::Int<64>, cute::Int<kHeight>, cute::Int<16>>>());
    const auto at = [&](int m, int k) TE_INLINE {
      return kTransposed ? pairs[2 * slice + k][2 * strip + m]
                         : pairs[2 * strip + m][2 * slice + k];
    };
    Instruction::fma(at(0, 0), at(1, 0), at(0, 1), at(1, 1), rows.Descriptor(), sums[kIndex]...);
  }
};

template <typename Format, typename T>
Kernel FourBitKernel(int tile_rows, bool transposed) {
  if (tile_rows == kTallTile) {
    return transposed ? KernelOf<FourBitWeights<Format, T, kTallTile, true>>()
                      : KernelOf<FourBitWeights<Format, T, kTallTile, false>>();
  }
  if (transposed) return {};
  if constexpr (FourBitWeights<Format, T, kShortTile, false>::kInBf16) {
    if (tile_rows == kMediumTile) return KernelOf<FourBitWeights<Format, T, kMediumTile, false>>();
  }
  if (tile_rows != kShortTile) return {};
  return KernelOf<FourBitWeights<Format, T, kShortTile, false>>();
}

}  // namespace te_jax::serving
