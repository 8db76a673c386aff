#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "cc/base/activations.h"
#include "cc/base/experts.h"
#include "cc/base/fp8.h"
#include "cuda/common/elements.cuh"
#include "cuda/sm90/fp8_accumulators.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace te_jax::sm90 {

// Applies the activation to a share of up to 128 rows and 256 columns, and quantises it. With a
// gate those are 128 gate columns and then their up columns.
//
// The math warps do this, since FP8 multiplies a tile faster than the spare warps could activate
// it. Four lanes have a whole row between them, and each has the up value for its gate values.
template <typename T>
struct Fp8UpEpilogue {
  using A = Fp8Accumulators;

  ExpertsUp problem;
  Strips strips;
  float* act_scales;

  __device__ __forceinline__ bool Finish(const Share& share, int warp, A& accumulators) const {
    if (warp * A::kWarpRows < share.rows.size) {
      if (problem.input_weights) Weigh(share, warp, accumulators);
      if (problem.bi.gate) AddBias(share, accumulators);
      Activations::With(problem.activation.row, [&](auto function) TE_INLINE {
        using Function = decltype(function);
        constexpr int kBlocks = 2 / Function::kHalves;
#pragma unroll
        for (int i = 0; i < 2 * kBlocks; ++i) {
          Block128 act;
          ActivateBlock<Function>(accumulators.sums + i / 2 * kPerHalf + i % 2 * 2, act);
          QuantizeAndStore(act, share, A::Row(warp, i % 2), share.tile.column * kBlocks + i / 2);
        }
      });
    }
    return problem.pre != nullptr;
  }

  // Stores the pre-activations, a lane to a vector.
  template <int kWarps, typename Receiver>
  __device__ __forceinline__ void Drain(const Share& share, int warp, Receiver& receiver) const {
    using G = typename Receiver::G;
    if (!problem.pre) return;
    const int column = strips.Column(share.tile.column, Lane() * kVectorSize);
    T* own = static_cast<T*>(problem.pre) + int64_t{share.rows.begin} * strips.columns + column;
    const int rows = column == kNoColumn ? 0 : share.rows.size;
    for (int top = 0; top < share.rows.size; top += G::kChunkRows) {
      receiver.Acquire();
#pragma unroll 4
      for (int row = top + warp; row < top + G::kChunkRows; row += kWarps) {
        const Vector pre = receiver.Read(row - top, Lane());
        if (row < rows) __stcs(reinterpret_cast<Vector*>(own + int64_t{row} * strips.columns), pre);
      }
      receiver.Release();
    }
  }

 private:
  static constexpr int kPerHalf = 2 * A::kPerStrip;

  // A lane's part of 128 columns of one row: of every 8 columns, a pair of T.
  static constexpr int kPairs = kFp8Block / 8;
  using Block128 = uint32_t[kPairs];

  __device__ __forceinline__ void Weigh(const Share& share, int warp, A& accumulators) const {
    float weights[A::kPerColumn];
#pragma unroll
    for (int i = 0; i < A::kPerColumn; ++i) {
      const int row = share.rows.begin + Min(A::Row(warp, i), share.rows.size - 1);
      weights[i] = problem.input_weights[problem.row_slots.Slot(row)];
    }
    accumulators.ForEachColumn(share, warp, [&](float* sums, int) TE_INLINE {
#pragma unroll
      for (int i = 0; i < A::kPerColumn; ++i) sums[A::Index(i)] *= weights[i];
    });
  }

  __device__ __forceinline__ void AddBias(const Share& share, A& accumulators) const {
    const int64_t first = share.tile.group * problem.bi.stride + Lane() % 4 * 2;
#pragma unroll
    for (int pair = 0; pair < 2 * kPairs; ++pair) {
      const T* bias = static_cast<const T*>(problem.bi[pair / kPairs]) + first;
      const int in_half = strips.InHalf(share.tile.column, pair * 8);
      const int column = in_half < strips.Width() ? in_half : 0;
      const float2 values = Unpack<T>(*reinterpret_cast<const uint32_t*>(bias + column));
#pragma unroll
      for (int i = 0; i < 4; ++i) accumulators.sums[4 * pair + i] += i % 2 ? values.y : values.x;
    }
  }

  // Rounds before and after, as the unfused stage does and as the backward pass will see it.
  template <typename Function>
  __device__ __forceinline__ void ActivateBlock(const float* sums, Block128& act) const {
    const ActivationParameters& parameters = problem.activation.parameters;
    const auto rounded = [](const float* pair) { return Unpack<T>(Pack<T>(pair[0], pair[1])); };
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float2 gate = rounded(sums + 4 * pair);
      const float2 up = Function::kHalves == 2 ? rounded(sums + kPerHalf + 4 * pair) : gate;
      act[pair] = Pack<T>(Function::Apply(gate.x, up.x, parameters).value,
                          Function::Apply(gate.y, up.y, parameters).value);
    }
  }

  __device__ __forceinline__ void QuantizeAndStore(const Block128& act, const Share& share, int row,
                                                   int block) const {
    const int size = problem.expert_size, columns = size - block * kFp8Block;
    const float scale = Fp8Scale(LargestMagnitude(act, columns)), inverse = __frcp_rn(scale);
    const auto quantized = [&](int pair) {
      const float2 values = Unpack<T>(act[pair]);
      return uint32_t{__nv_fp8x2_e4m3(float2{values.x * inverse, values.y * inverse}).__x};
    };

    const bool has_row = row < share.rows.size;
    const int64_t sorted_row = share.rows.begin + row;
    if (has_row && columns > 0 && Lane() % 4 == 0) {
      act_scales[int64_t{block} * problem.groups.rows + sorted_row] = scale;
    }
    uint8_t* values = static_cast<uint8_t*>(problem.act) + sorted_row * size + block * kFp8Block;
#pragma unroll
    for (int first = 0; first < kPairs; first += 8) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[i] = quantized(first + 2 * i) | quantized(first + 2 * i + 1) << 16;
      }
      // Now a lane has 16 consecutive columns: the first 8 in its words' low halves.
      TransposeInQuad(words);
      const auto halves = [&](int i, int select) {
        return __byte_perm(words[i], words[i + 1], select);
      };
      const Vector vector{halves(0, 0x5410), halves(2, 0x5410), halves(0, 0x7632),
                          halves(2, 0x7632)};
      const int column = first * 8 + Lane() % 4 * sizeof(Vector);
      if (has_row && column < columns) *reinterpret_cast<Vector*>(values + column) = vector;
    }
  }

  // Of the row's first `columns` values. Magnitudes order as their bits do, with NaN on top.
  __device__ __forceinline__ static float LargestMagnitude(const Block128& act, int columns) {
    uint32_t largest = 0;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      if (pair / 2 * kFp8Alignment < columns) largest = __vmaxu2(largest, act[pair] & 0x7FFF7FFF);
    }
    largest = Max(largest & 0xFFFF, largest >> 16);
    largest = Max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = Max(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    return Unpack<T>(largest).x;
  }

  // Among each four lanes, word i of lane j becomes word j of lane i.
  __device__ __forceinline__ static void TransposeInQuad(uint32_t (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
#pragma unroll
      for (int low = 0; low < 4; ++low) {
        if (low & bit) continue;
        const bool is_high = Lane() & bit;
        const uint32_t got =
            __shfl_xor_sync(kAllLanes, is_high ? words[low] : words[low + bit], bit);
        words[low] = is_high ? got : words[low];
        words[low + bit] = is_high ? words[low + bit] : got;
      }
    }
  }
};

}  // namespace te_jax::sm90
