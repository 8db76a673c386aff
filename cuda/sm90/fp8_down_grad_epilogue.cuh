#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "cc/base/activations.h"
#include "cc/base/experts.h"
#include "cc/base/fp8.h"
#include "cuda/common/activation_gradient.cuh"
#include "cuda/common/elements.cuh"
#include "cuda/sm90/fp8_accumulators.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace te_jax::sm90 {

// Takes the activation's gradient on a share of up to 128 rows and 256 columns, and quantises it.
//
// The math warps do this, as in Fp8UpEpilogue. Each turns its 16 rows over in shared memory, so
// that a lane has one vector of a row, and half a warp has all that shares a scale.
template <typename T>
struct Fp8DownGradEpilogue {
  using A = Fp8Accumulators;

  ExpertsDownGrad problem;
  uint8_t* dpre_values;
  float* dpre_scales;

  __device__ __forceinline__ bool Finish(const Share& share, int warp, A& accumulators) const {
    if (warp * A::kWarpRows >= share.rows.size) return false;
    const float weights = WeightOfRow(problem, share.rows.begin, share.rows.size,
                                      warp * A::kWarpRows + Lane() % A::kWarpRows);
    accumulators.Stage<T>(warp);
    Activations::With(problem.activation.row, [&](auto function) TE_INLINE {
      FinishAs<decltype(function)>(share, warp, accumulators, weights);
    });
    // Overwriting the sums tells the compiler that their registers were free meanwhile.
#pragma unroll
    for (float& sum : accumulators.sums) sum = 0;
    return false;
  }

  template <int kWarps, typename Receiver>
  __device__ void Drain(const Share&, int /*warp*/, Receiver&) const {}

 private:
  static constexpr int kRowsAtOnce = 4;
  static constexpr int kLanesPerBlock = kFp8Block / kVectorSize;
  static_assert(kLanesPerBlock == A::kWarpRows && kColumnsPerPart == kFp8Block,
                "of each block of each row, one lane keeps the scales and the part of the dot");

  template <typename Function>
  __device__ __forceinline__ void FinishAs(const Share& share, int warp, const A& accumulators,
                                           float weights) const {
    constexpr int kHalves = Function::kHalves;
    const int vectors = problem.expert_size / kVectorSize;
    const int padded_vectors = Fp8PaddedPart(problem.expert_size, kHalves) / kVectorSize;
    const int vector = share.tile.column * kWarpSize + Lane();
    const int64_t top = share.rows.begin + warp * A::kWarpRows;
    const int rows = Min(A::kWarpRows, share.rows.size - warp * A::kWarpRows);
    const int own_rows = vector < vectors ? rows : 0;
    const int padded_rows = vector < padded_vectors ? rows : 0;
    const Vector* pre = static_cast<const Vector*>(problem.pre) + top * kHalves * vectors + vector;
    Vector* dpre = static_cast<Vector*>(problem.dpre) + top * kHalves * vectors + vector;
    Vector* weighted = static_cast<Vector*>(problem.weighted_act) + top * vectors + vector;
    uint2* values = reinterpret_cast<uint2*>(dpre_values) + top * kHalves * padded_vectors + vector;

    Vector next[kRowsAtOnce][kHalves] = {};
    const auto load = [&](int row, Vector(&to)[kHalves]) TE_INLINE {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (row < own_rows) to[half] = __ldcs(pre + uint32_t(row * kHalves + half) * vectors);
      }
    };
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) load(i, next[i]);

    float kept_dot = 0;
    uint32_t kept_largest = 0;
#pragma unroll 1
    for (int first = 0; first < rows; first += kRowsAtOnce) {
      // Phase by phase, so that one row's shuffles hide behind the others'.
      Vector gradients[kRowsAtOnce][2] = {};
      float dots[kRowsAtOnce];
      uint32_t largest[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const int row = first + i;
        Floats g = Widen<T>(accumulators.StagedVector(warp, row));
        Floats gate = Widen<T>(next[i][0]), up = Widen<T>(next[i][kHalves - 1]);
        load(row + kRowsAtOnce, next[i]);
        const float weight = __shfl_sync(kAllLanes, weights, row);
        const float dot =
            TakeGradient<Function>(problem.activation.parameters, weight, g, gate, up);
        const bool inside = row < own_rows;
        dots[i] = inside ? dot : 0;
        if (inside) gradients[i][0] = Narrow<T>(gate);
        if (inside && kHalves == 2) gradients[i][1] = Narrow<T>(up);
        largest[i] = LargestMagnitudes(gradients[i]);
        if (inside) __stcs(weighted + uint32_t(row) * vectors, Narrow<T>(g));
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          if (inside) __stcs(dpre + uint32_t(row * kHalves + half) * vectors, gradients[i][half]);
        }
      }
#pragma unroll
      for (int distance = 1; distance < kLanesPerBlock; distance *= 2) {
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) {
          dots[i] += __shfl_xor_sync(kAllLanes, dots[i], distance);
          largest[i] = __vmaxu2(largest[i], __shfl_xor_sync(kAllLanes, largest[i], distance));
        }
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const int row = first + i;
        if (row == Lane() % kLanesPerBlock) kept_dot = dots[i], kept_largest = largest[i];
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const uint2 rounded = Quantize(gradients[i][half], Scale(largest[i], half));
          if (row < padded_rows) values[uint32_t(row * kHalves + half) * padded_vectors] = rounded;
        }
      }
    }

    const int blocks = Fp8Blocks(problem.expert_size), block = vector / kLanesPerBlock;
    if (block >= blocks || Lane() % kLanesPerBlock >= rows) return;
    const int64_t row = top + Lane() % kLanesPerBlock, all_rows = problem.groups.rows;
    problem.dweight_parts[block * all_rows + row] = kept_dot;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      dpre_scales[(half * blocks + block) * all_rows + row] = Scale(kept_largest, half);
    }
  }

  // Of each vector, as a pair of T. Magnitudes order as their bits do, with NaN on top.
  __device__ __forceinline__ static uint32_t LargestMagnitudes(const Vector (&halves)[2]) {
    const auto of_pairs = [](const Vector& v) {
      constexpr uint32_t kMagnitudes = 0x7FFF7FFF;
      return __vmaxu2(__vmaxu2(v.x & kMagnitudes, v.y & kMagnitudes),
                      __vmaxu2(v.z & kMagnitudes, v.w & kMagnitudes));
    };
    const uint32_t gate = of_pairs(halves[0]), up = of_pairs(halves[1]);
    return __vmaxu2(__byte_perm(gate, up, 0x5410), __byte_perm(gate, up, 0x7632));
  }

  __device__ __forceinline__ static float Scale(uint32_t largest, int half) {
    const float2 both = Unpack<T>(largest);
    return Fp8Scale(half ? both.y : both.x);
  }

  __device__ __forceinline__ static uint2 Quantize(const Vector& vector, float scale) {
    const Floats x = Widen<T>(vector);
    const float inverse = InverseOfScale(scale);
    const auto four = [&](int i) {
      return __nv_fp8x4_e4m3(
                 float4{x[i] * inverse, x[i + 1] * inverse, x[i + 2] * inverse, x[i + 3] * inverse})
          .__x;
    };
    return {four(0), four(4)};
  }
};

}  // namespace te_jax::sm90
