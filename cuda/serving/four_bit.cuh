#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <type_traits>
#include <utility>
#include <variant>

#include "cc/base/serving/four_bit.h"
#include "cuda/common/elements.cuh"
#include "cuda/serving/instructions.cuh"
#include "cuda/serving/kernel.cuh"

// 4-bit weights, which the math warps widen in registers. A `Format` provides:
//
//   Stored, Scale    the type of a scale in memory, and the 16-bit one that holds its value
//   Twice(scale)     a scale in both halves of a register, in a form of the format's own
//   Two(address)     two neighbouring scales in the halves of a register, in the same form
//   Weights<T, kSmall>(word, j, scales)
//                    two of a word's values times those, rounded once to T
//   kLargeBits       the bits that mark a large scale, in four stored bytes. With kSmall, none is.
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
  // The usual types. With others the weights go through fp32.
  static constexpr bool kInBf16 =
      std::is_same_v<T, __nv_bfloat16> && std::is_same_v<typename Format::Scale, __nv_bfloat16>;
  static constexpr bool kIsTransposed = kTransposed, kTakesUpdate = true;
  static constexpr bool kHasHelpers = kRows == kShortTile;
  static constexpr int kDepth = kRows == kShortTile ? 128 : 64;
  static constexpr int kMostBlocks = S::kIsPersistent ? 1 : kRows == kMediumTile ? 3 : 4;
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
  using Spare = std::conditional_t<kHasHelpers, HelpersSums, std::monostate>;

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
    if constexpr (kRows == kShortTile) {
      MultiplyAsWarp<kHeight>(ring, steps, warp, sums);
    } else {
      MultiplyAsWarpgroup<kHeight>(ring, steps, warp, sums);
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
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.Advance()) {
      const Stage& stage = ring.WaitFull();
      Batch next = Read(stage, warp, 0);
      WithSmallness(LargeBits(stage, warp), [&](auto is_small) TE_INLINE {
#pragma unroll
        for (int index = 0; index < kBatches; ++index) {
          const Batch batch = next;
          if (index + 1 < kBatches) next = Read(stage, warp, index + 1);
          uint32_t pairs[4][4];
          Widen<is_small.value>(batch, pairs);
#pragma unroll
          for (int top = 0; top < kHeight; top += 8) {
            const int row = top + Lane() % 8, vector = index % 2 * 4 + Lane() / 8;
            uint32_t b[4];
            LoadMatrices(stage.rows[index / 2].vectors[row][Swizzle(row, vector)], b);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              const int strip = i % 2, k = i / 2 * 2;
              const uint32_t *low = pairs[2 * strip], *high = pairs[2 * strip + 1];
              Mma<T>({low[k], high[k], low[k + 1], high[k + 1]}, b + k, sums[strip] + top / 2);
            }
          }
        }
      });
      ring.ReleaseAfterLoads();
    }
  }

  // A warpgroup widens while the others multiply.
  template <int kHeight>
  __device__ __forceinline__ static void MultiplyAsWarpgroup(Cursor<Stage>& ring, int steps,
                                                             int warp, Sums<kRows>& sums) {
    static_assert(kBatches == 2);
    const Stage* stage;
    Batch batches[kBatches];
    uint32_t large_bits;
    const auto read = [&]() TE_INLINE {
      large_bits = LargeBits(*stage, warp);
#pragma unroll
      for (int index = 0; index < kBatches; ++index) batches[index] = Read(*stage, warp, index);
    };
    stage = &ring.WaitFull();
    read();
    for (auto& strip : sums) sm90::FenceRegisters(strip);
#pragma unroll 1
    for (int step = 1; step <= steps; ++step) {
      const int slot = ring.slot();
      ring.Advance();
      uint32_t pairs[kBatches][4][4];
      WithSmallness(large_bits, [&](auto is_small) TE_INLINE {
#pragma unroll
        for (int i = 0; i < kBatches; ++i) Widen<is_small.value>(batches[i], pairs[i]);
      });
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 4 * kBatches; ++i) {
        const int strip = i % 2, slice = i / 2;
        Issue<kHeight>(pairs[slice / 2], strip, slice % 2, stage->rows[0].Slice(slice), sums[strip],
                       std::make_index_sequence<kHeight / 2>());
      }
      cute::warpgroup_commit_batch();
      if (step < steps) stage = &ring.WaitFull();
      read();  // After the last step it is for nothing, but a branch would cost more.
      cute::warpgroup_wait<0>();
      ring.Release(slot);
    }
    for (auto& strip : sums) sm90::FenceRegisters(strip);
  }

  // Of the lane's share of its warpgroup's scales.
  __device__ __forceinline__ static uint32_t LargeBits(const Stage& stage, int warp) {
    if constexpr (!kInBf16 || Format::kLargeBits == 0) return 0;
    const auto& scales = stage.scales[warp / kWarpgroupWarps];
    if constexpr (sizeof(scales) == kWarpSize * sizeof(uint2)) {
      const uint2 own = reinterpret_cast<const uint2*>(scales)[Lane()];
      return (own.x | own.y) & Format::kLargeBits;
    } else {
      const uint4 own = reinterpret_cast<const uint4*>(scales)[Lane()];
      return (own.x | own.y | own.z | own.w) & Format::kLargeBits;
    }
  }

  template <typename Function>
  __device__ __forceinline__ static void WithSmallness(uint32_t large_bits, Function function) {
    if constexpr (kInBf16 && Format::kLargeBits != 0) {
      if (__builtin_expect(__all_sync(kAllLanes, large_bits == 0), 1))
        return function(std::true_type());
    }
    function(std::false_type());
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
    if constexpr (kTransposed) {
      LoadTransposedMatrices(words[0][own][32 * index + Lane()], b.words);
    } else {
      LoadMatrices(words[Lane() / 16][index][16 * own + Lane() % 16], b.words);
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

  template <bool kSmall>
  __device__ __forceinline__ static void Widen(const Batch& batch, uint32_t (&pairs)[4][4]) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      pairs[i / 4][i % 4] =
          Format::template Weights<T, kSmall>(batch.words[i / 4], i % 4, batch.scales[i / 4]);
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
    if (tile_rows == kHighTile) return KernelOf<FourBitWeights<Format, T, kHighTile, false>>();
  }
  if (tile_rows != kShortTile) return {};
  return KernelOf<FourBitWeights<Format, T, kShortTile, false>>();
}

}  // namespace te_jax::serving
