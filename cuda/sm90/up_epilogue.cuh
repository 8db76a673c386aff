#pragma once

#include <cstdint>

#include "cc/base/experts.h"
#include "cuda/common/elements.cuh"
#include "cuda/sm90/activation_epilogue.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace te_jax::sm90 {

// Applies the activation to a share of up to 128 rows and 256 columns, a lane to a vector. With a
// gate those are 128 gate columns and then their up columns, and a warp takes two rows at a time.
template <typename T>
struct UpEpilogue : ActivationEpilogue<UpEpilogue<T>, ExpertsUp> {
  using ActivationEpilogue<UpEpilogue, ExpertsUp>::problem;

  template <typename Function, int kWarps, typename Receiver>
  __device__ __forceinline__ void DrainAs(const Share& share, int warp, Receiver& receiver) const {
    using G = typename Receiver::G;
    constexpr int kHalves = Function::kHalves, kRowLanes = kWarpSize / kHalves;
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
        if (problem.bi.gate || problem.input_weights) {
          for_each_pre([&](Vector& value, int row, int half) {
            const int64_t in_bias = share.tile.group * problem.bi.stride + vector * kVectorSize;
            if (row < rows) value = Affine(value, share.rows.begin + row, half, in_bias);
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
        for (int i = 0; i < 2; ++i) act[i] = Apply<Function>(pre[i][0], pre[i][kHalves - 1]);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int row = top + first + i * kRowsApart;
          const int64_t at = int64_t{share.rows.begin + row} * vectors + vector;
          if (row < rows) static_cast<Vector*>(problem.act)[at] = act[i];
        }
      }
      receiver.Release();
    }
  }

 private:
  template <typename Function>
  __device__ __forceinline__ Vector Apply(const Vector& gate, const Vector& up) const {
    Floats values = Widen<T>(gate);
    const Floats ups = Widen<T>(up);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      values[i] = Function::Apply(values[i], ups[i], problem.activation.parameters).value;
    }
    return Narrow<T>(values);
  }

  __device__ Vector Affine(const Vector& product, int row, int half, int64_t in_bias) const {
    const float weight =
        problem.input_weights ? problem.input_weights[problem.row_slots.Slot(row)] : 1;
    const T* bias = static_cast<const T*>(problem.bi[half]);
    Floats sum = Widen<T>(bias ? *reinterpret_cast<const Vector*>(bias + in_bias) : Vector{});
    const Floats widened = Widen<T>(product);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sum[i] += weight * widened[i];
    return Narrow<T>(sum);
  }
};

}  // namespace te_jax::sm90
