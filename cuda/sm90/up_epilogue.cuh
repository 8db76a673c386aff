#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "cc/base/experts.h"
#include "cc/base/fp8.h"
#include "cuda/sm90/activations.cuh"
#include "cuda/sm90/elements.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace te_jax::sm90 {

inline Strips StripsOf(const ExpertsUp& problem) {
  return IsGated(problem.activation) ? Strips::Gated(problem.expert_size)
                                     : Strips::Adjacent(problem.expert_size);
}

// Applies the activation to a share of up to 128 rows and 256 columns, a lane to a vector. With a
// gate those are 128 gate columns and then their up columns, and a warp takes two rows at a time.
template <typename T, bool kQuantize>
struct UpEpilogue {
  ExpertsUp problem;
  float* act_scales;  // With kQuantize.

  template <typename A>
  __device__ bool Finish(const Share&, int, A&) const {
    return true;
  }

  template <int kWarps, typename Receiver>
  __device__ __forceinline__ void Drain(const Share& share, int warp, Receiver& receiver) const {
    WithActivation(problem.activation, [&](auto activation) TE_INLINE {
      DrainAs<activation.value, kWarps>(share, warp, receiver);
    });
  }

 private:
  template <Activation kActivation, int kWarps, typename Receiver>
  __device__ __forceinline__ void DrainAs(const Share& share, int warp, Receiver& receiver) const {
    using G = typename Receiver::G;
    static_assert(G::kStrips * kBlockSize == kWarpSize * kVectorSize);
    constexpr int kHalves = IsGated(kActivation) ? 2 : 1, kRowLanes = kWarpSize / kHalves;
    const int vectors = problem.expert_size / kVectorSize;
    const int own = Lane() % kRowLanes, vector = share.tile.column * kRowLanes + own;
    const int rows = vector < vectors ? share.rows.size : 0;
    for (int top = 0; top < share.rows.size; top += G::kChunkRows) {
      receiver.Acquire();
      // Two rows at a time, phase by phase, so that one's latencies hide behind the other's.
      constexpr int kRowsApart = kWarps * kHalves;
#pragma unroll 1
      for (int pass = 0; pass < G::kChunkRows; pass += 2 * kRowsApart) {
        const int first = pass + warp * kHalves + Lane() / kRowLanes;
        Vector pre[2][kHalves], act[2];
        const auto for_each_pre = [&](auto visit) TE_INLINE {
#pragma unroll
          for (int i = 0; i < 2 * kHalves; ++i) {
            visit(pre[i / kHalves][i % kHalves], top + first + i / kHalves * kRowsApart,
                  i % kHalves);
          }
        };
        for_each_pre([&](Vector& value, int row, int half) {
          value = receiver.Read(row - top, half * kRowLanes + own);
        });
        if (problem.bi || problem.input_weights) {
          for_each_pre([&](Vector& value, int row, int half) {
            const int64_t bias = (int64_t{share.tile.group} * kHalves + half) * vectors + vector;
            if (row < rows) value = Affine(value, share.rows.begin + row, bias);
          });
        }
        if (problem.pre) {
          for_each_pre([&](Vector& value, int row, int half) {
            const int64_t at =
                (int64_t{share.rows.begin + row} * kHalves + half) * vectors + vector;
            if (row < rows) __stcs(static_cast<Vector*>(problem.pre) + at, value);
          });
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) act[i] = Apply<kActivation>(pre[i][0], pre[i][kHalves - 1]);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int row = top + first + i * kRowsApart;
          StoreActivation(act[i], row < rows, share.rows.begin + row, vector, vectors);
        }
      }
      receiver.Release();
    }
  }

  template <Activation kActivation>
  __device__ __forceinline__ static Vector Apply(const Vector& gate, const Vector& up) {
    Floats values = Widen<T>(gate);
    const Floats ups = Widen<T>(up);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i)
      values[i] = Activate<kActivation>(values[i], ups[i]).value;
    return Narrow<T>(values);
  }

  __device__ Vector Affine(const Vector& product, int row, int64_t bias_index) const {
    const float weight =
        problem.input_weights ? problem.input_weights[problem.row_slots.Slot(row)] : 1;
    Floats sum =
        Widen<T>(problem.bi ? static_cast<const Vector*>(problem.bi)[bias_index] : Vector{});
    const Floats widened = Widen<T>(product);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sum[i] += weight * widened[i];
    return Narrow<T>(sum);
  }

  __device__ __forceinline__ void StoreActivation(const Vector& act, bool inside, int64_t row,
                                                  int vector, int vectors) const {
    if constexpr (kQuantize) {
      constexpr int kBlockLanes = kFp8Block / kVectorSize;
      // Magnitudes order as their bits do, and NaN comes out on top.
      const auto magnitudes = [](uint32_t pair) { return pair & 0x7FFF7FFF; };
      uint32_t largest = __vmaxu2(__vmaxu2(magnitudes(act.x), magnitudes(act.y)),
                                  __vmaxu2(magnitudes(act.z), magnitudes(act.w)));
      largest = inside ? Max(largest & 0xFFFF, largest >> 16) : 0;
      const bool in_first = Lane() < kBlockLanes;
      const uint32_t of_first = __reduce_max_sync(kAllLanes, in_first ? largest : 0);
      const uint32_t of_second = __reduce_max_sync(kAllLanes, in_first ? 0 : largest);
      const float scale = Fp8Scale(Unpack<T>(in_first ? of_first : of_second).x);
      // One Newton step makes the quotient as good as a division's, without its branches.
      const float guess = Reciprocal(scale), inverse = fmaf(guess, fmaf(-scale, guess, 1), guess);
      const Floats f = Widen<T>(act);
      const auto quad = [&](int i) {
        return __nv_fp8x4_e4m3(float4{f[i] * inverse, f[i + 1] * inverse, f[i + 2] * inverse,
                                      f[i + 3] * inverse})
            .__x;
      };
      const uint2 values{quad(0), quad(4)};
      if (inside) static_cast<uint2*>(problem.act)[row * vectors + vector] = values;
      if (inside && vector % kBlockLanes == 0) {
        act_scales[int64_t{vector / kBlockLanes} * problem.groups.rows + row] = scale;
      }
    } else if (inside) {
      static_cast<Vector*>(problem.act)[row * vectors + vector] = act;
    }
  }
};

}  // namespace te_jax::sm90
