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
#pragma unroll 2
      for (int first = 0; first < G::kChunkRows; first += kWarps * kHalves) {
        const int chunk_row = first + warp * kHalves + Lane() / kRowLanes;
        const bool inside = top + chunk_row < rows;
        const int64_t row = share.rows.begin + top + chunk_row;
        Floats pre[kHalves];
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const int column = half * vectors + vector;
          Vector packed = receiver.Read(chunk_row, half * kRowLanes + own);
          if (inside && (problem.bi || problem.input_weights)) {
            packed = Affine(packed, row, int64_t{share.tile.group} * kHalves * vectors + column);
          }
          if (inside && problem.pre) {
            __stcs(static_cast<Vector*>(problem.pre) + row * kHalves * vectors + column, packed);
          }
          pre[half] = Widen<T>(packed);
        }
        Floats act;
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) {
          act[i] = Activate<kActivation>(pre[0][i], pre[kHalves - 1][i]).value;
        }
        StoreActivation(Narrow<T>(act), inside, row, vector, vectors);
      }
      receiver.Release();
    }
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
#pragma unroll
      for (int distance = kBlockLanes / 2; distance; distance /= 2) {
        largest = Max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
      }
      const float scale = Fp8Scale(Unpack<T>(largest).x), inverse = __frcp_rn(scale);
      const Floats f = Widen<T>(act);
      const auto quad = [&](int i) {
        return __nv_fp8x4_e4m3(float4{f[i] * inverse, f[i + 1] * inverse, f[i + 2] * inverse,
                                      f[i + 3] * inverse})
            .__x;
      };
      if (!inside) return;
      static_cast<uint2*>(problem.act)[row * vectors + vector] = {quad(0), quad(4)};
      if (vector % kBlockLanes == 0) {
        act_scales[int64_t{vector / kBlockLanes} * problem.groups.rows + row] = scale;
      }
    } else if (inside) {
      static_cast<Vector*>(problem.act)[row * vectors + vector] = act;
    }
  }
};

}  // namespace te_jax::sm90
