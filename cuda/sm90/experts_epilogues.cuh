#pragma once

#include <cstdint>

#include "cc/base/experts.h"
#include "cuda/sm90/accumulators.cuh"
#include "cuda/sm90/activations.cuh"
#include "cuda/sm90/constant.cuh"
#include "cuda/sm90/elements.cuh"

// The epilogues that apply the activation and its gradient. Their rows are gathered, so a block
// has up to 128 rows of all 256 columns, and a chunk is 32 of those rows.
namespace te_jax::sm90 {

template <typename Derived>
struct ActivationEpilogue {
  using G = Geometry<Split::kRows>;
  using Receiver = ChunkReceiver<Split::kRows>;
  static_assert(G::kChunkRows == kWarpSize && G::kStrips * kBlockSize == kWarpSize * kVectorSize);
  static constexpr int kRowsPerWarp = G::kChunkRows / Roles<true>::kEpilogueWarps;

  __device__ bool Finish(const Share&, int, Accumulators<Split::kRows>&) const { return true; }

  template <int kWarps>
  __device__ __forceinline__ void Drain(const Share& share, int warp, Receiver& receiver) const {
    static_assert(kWarps * kRowsPerWarp == G::kChunkRows);
    const Derived& self = static_cast<const Derived&>(*this);
    WithConstant<0, int(Activation::kSquaredRelu)>(int(self.problem.activation), [&](auto code) {
      self.template DrainAs<Activation(code.value)>(share, warp, receiver);
    });
  }

  // The share's row that is the warp's `index`-th: it takes eight adjacent ones of each chunk.
  __device__ static int RowOf(int warp, int index) {
    return index / kRowsPerWarp * G::kChunkRows + warp * kRowsPerWarp + index % kRowsPerWarp;
  }

  // Lane i gets the routing weight of the warp's i-th row.
  __device__ static float LoadWeights(const float* weights, const RowSlots& row_slots,
                                      const Share& share, int warp) {
    const int row = RowOf(warp, Lane());
    return weights && row < share.rows.size ? weights[row_slots.Slot(share.rows.begin + row)] : 1;
  }
};

template <typename T>
struct UpEpilogue : ActivationEpilogue<UpEpilogue<T>> {
  using Base = ActivationEpilogue<UpEpilogue<T>>;

  ExpertsUp problem;

  // With a gate, a tile is 128 gate columns and then their up columns, and a row takes 16 lanes.
  template <Activation kActivation>
  __device__ __forceinline__ void DrainAs(const Share& share, int warp,
                                          typename Base::Receiver& receiver) const {
    constexpr int kHalves = IsGated(kActivation) ? 2 : 1, kRowLanes = kWarpSize / kHalves;
    const int vectors = problem.expert_size / kVectorSize;
    const int own = Lane() % kRowLanes, vector = share.tile.column * kRowLanes + own;
    const int rows = vector < vectors ? share.rows.size : 0;
    const bool affine = problem.bi || problem.input_weights;
    const float weights = Base::LoadWeights(problem.input_weights, problem.row_slots, share, warp);
    Vector bias[kHalves] = {};
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int64_t at = (int64_t{share.tile.group} * kHalves + half) * vectors + vector;
      if (problem.bi && rows) bias[half] = static_cast<const Vector*>(problem.bi)[at];
    }

    for (int chunk = 0; chunk < Base::G::Chunks(share); ++chunk) {
      receiver.Acquire();
#pragma unroll 2
      for (int pass = 0; pass < Base::kRowsPerWarp; pass += kHalves) {
        const int index = chunk * Base::kRowsPerWarp + pass + Lane() / kRowLanes;
        const int row = Base::RowOf(warp, index);
        const int64_t sorted_row = share.rows.begin + row;
        Floats pre[kHalves];
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          Vector packed = receiver.Read(row % Base::G::kChunkRows, half * kRowLanes + own);
          if (affine) packed = Affine(packed, __shfl_sync(kAllLanes, weights, index), bias[half]);
          if (problem.pre && row < rows) {
            __stcs(static_cast<Vector*>(problem.pre) + (sorted_row * kHalves + half) * vectors +
                       vector,
                   packed);
          }
          pre[half] = Widen<T>(packed);
        }
        Floats act;
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) {
          act[i] = Activate<kActivation>(pre[0][i], pre[kHalves - 1][i]).value;
        }
        if (row < rows)
          static_cast<Vector*>(problem.act)[sorted_row * vectors + vector] = Narrow<T>(act);
      }
      receiver.Release();
    }
  }

 private:
  __device__ static Vector Affine(const Vector& product, float weight, const Vector& bias) {
    Floats sum = Widen<T>(bias);
    const Floats widened = Widen<T>(product);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sum[i] += weight * widened[i];
    return Narrow<T>(sum);
  }
};

template <typename T>
struct DownGradEpilogue : ActivationEpilogue<DownGradEpilogue<T>> {
  using Base = ActivationEpilogue<DownGradEpilogue<T>>;
  static constexpr int kPartLanes = kWeightGradientColumns / kVectorSize;

  ExpertsDownGrad problem;

  // A warp takes a row at a time. It asks L2 for the pre-activations a chunk ahead, and loads them
  // a row ahead.
  template <Activation kActivation>
  __device__ __forceinline__ void DrainAs(const Share& share, int warp,
                                          typename Base::Receiver& receiver) const {
    constexpr int kHalves = IsGated(kActivation) ? 2 : 1;
    const int vectors = problem.expert_size / kVectorSize;
    const int vector = share.tile.column * kWarpSize + Lane();
    const int rows = vector < vectors ? share.rows.size : 0;
    const auto pre_index = [&](int row, int half) {
      return (int64_t{share.rows.begin + row} * kHalves + half) * vectors + vector;
    };
    const auto* pre = static_cast<const Vector*>(problem.pre);
    const auto prefetch_row = [&](int index) {
      const int row = Base::RowOf(warp, index);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (row < rows) asm volatile("prefetch.global.L2 [%0];" ::"l"(pre + pre_index(row, half)));
      }
    };
    Vector next[kHalves] = {};
    const auto load_row = [&](int index) {
      const int row = Base::RowOf(warp, index);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (row < rows) next[half] = __ldcs(pre + pre_index(row, half));
      }
    };

    for (int index = 1; index < Base::kRowsPerWarp; ++index) prefetch_row(index);
    const float weights = Base::LoadWeights(problem.weights, problem.row_slots, share, warp);
    load_row(0);
    for (int chunk = 0; chunk < Base::G::Chunks(share); ++chunk) {
      receiver.Acquire();
#pragma unroll 1
      for (int pass = 0; pass < Base::kRowsPerWarp; ++pass) {
        const int index = chunk * Base::kRowsPerWarp + pass, row = Base::RowOf(warp, index);
        Floats gate = Widen<T>(next[0]), up = Widen<T>(next[kHalves - 1]);
        load_row(index + 1);
        prefetch_row(index + Base::kRowsPerWarp);
        Floats g = Widen<T>(receiver.Read(row % Base::G::kChunkRows, Lane()));
        const float weight = __shfl_sync(kAllLanes, weights, index);
        float dot = 0;
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) {
          const Activated a = Activate<kActivation>(gate[i], up[i]);
          dot += g[i] * a.value;
          gate[i] = weight * g[i] * a.by_gate;
          up[i] = weight * g[i] * a.by_up;
          g[i] = weight * a.value;
        }
        dot = SumOverPart(row < rows ? dot : 0);
        if (row >= rows) continue;
        const int64_t sorted_row = share.rows.begin + row;
        auto* dpre = static_cast<Vector*>(problem.dpre);
        dpre[pre_index(row, 0)] = Narrow<T>(gate);
        if (kHalves == 2) dpre[pre_index(row, 1)] = Narrow<T>(up);
        static_cast<Vector*>(problem.weighted_act)[sorted_row * vectors + vector] = Narrow<T>(g);
        if (Lane() % kPartLanes == 0) {
          problem.dweight_parts[int64_t{vector / kPartLanes} * problem.groups.rows + sorted_row] =
              dot;
        }
      }
      receiver.Release();
    }
  }

 private:
  __device__ static float SumOverPart(float value) {
#pragma unroll
    for (int distance = kPartLanes / 2; distance; distance /= 2) {
      value += __shfl_xor_sync(kAllLanes, value, distance);
    }
    return value;
  }
};

}  // namespace te_jax::sm90
