#pragma once

#include <cstdint>

#include "cc/base/experts.h"
#include "cuda/common/activation_gradient.cuh"
#include "cuda/serving/ring.cuh"

namespace te_jax::serving {

// One thread's part in taking the activation's gradient on its warpgroup's 128 columns of a tall
// tile. Half a warp has a row, and a lane one vector of every eighth row.
template <typename T>
class DownGrad {
  using Staged = Staging<kTallTile>;
  static constexpr int kLanes = Staged::kVectors;
  static constexpr int kRowsApart = kWarpgroupSize / kLanes;
  static constexpr int kRowsAtOnce = 4;
  static_assert(kLanes * kVectorSize == kColumnsPerPart && kTallTile == kWarpgroupSize);

 public:
  // `column` is the warpgroup's first.
  __device__ __forceinline__ DownGrad(const ExpertsDownGrad& problem, const Work& work, int column,
                                      int thread)
      : problem_(problem), work_(work), column_(column), thread_(thread) {}

  // Before the product: asks L2 for one row's pre-activations, and returns its routing weight.
  __device__ __forceinline__ float Start() const {
    const int lane = thread_ % kWarpSize;
    const int row = (thread_ - lane) / kLanes + lane % 2 + lane / 2 * kRowsApart;
    const int halves = problem_.activation.Halves();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2, column = column_ + i % 2 * kStripColumns;
      if (row >= work_.rows || half >= halves || column >= problem_.expert_size) continue;
      const int64_t at = (int64_t{work_.first_row + row} * halves + half) * problem_.expert_size;
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(static_cast<const T*>(problem_.pre) + at + column));
    }
    return WeightOfRow(problem_, work_.first_row, work_.rows, row);
  }

  // `weights` is what `Start` returned.
  template <typename Function>
  __device__ __forceinline__ void Finish(Staged& staged, float weights) const {
    constexpr int kHalves = Function::kHalves;
    const int own = thread_ % kLanes, first_row = thread_ / kLanes;
    const int vectors = problem_.expert_size / kVectorSize, vector = column_ / kVectorSize + own;
    const int rows = vector < vectors ? work_.rows : 0;
    const int64_t top = work_.first_row;
    const Vector* pre = static_cast<const Vector*>(problem_.pre) + top * kHalves * vectors + vector;
    Vector* dpre = static_cast<Vector*>(problem_.dpre) + top * kHalves * vectors + vector;
    Vector* weighted = static_cast<Vector*>(problem_.weighted_act) + top * vectors + vector;
    float* dots =
        problem_.dweight_parts + int64_t{column_ / kColumnsPerPart} * problem_.groups.rows + top;

    Vector next[kRowsAtOnce][kHalves] = {};
    const auto load = [&](int row, Vector(&to)[kHalves]) TE_INLINE {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (row < rows) to[half] = __ldcs(pre + int64_t{row * kHalves + half} * vectors);
      }
    };
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) load(first_row + i * kRowsApart, next[i]);
#pragma unroll 1
    for (int turn = 0; turn * kRowsApart < work_.rows; turn += kRowsAtOnce) {
      float terms[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const int row = first_row + (turn + i) * kRowsApart;
        Floats g = Widen<T>(staged.At(row, own));
        Floats gate = Widen<T>(next[i][0]), up = Widen<T>(next[i][kHalves - 1]);
        load(row + kRowsAtOnce * kRowsApart, next[i]);
        const float weight = __shfl_sync(kAllLanes, weights, 2 * (turn + i) + first_row % 2);
        const float dot =
            TakeGradient<Function>(problem_.activation.parameters, weight, g, gate, up);
        const bool inside = row < rows;
        terms[i] = inside ? dot : 0;
        const Vector results[] = {Narrow<T>(gate), Narrow<T>(up), Narrow<T>(g)};
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          if (inside) __stcs(dpre + int64_t{row * kHalves + half} * vectors, results[half]);
        }
        if (inside) __stcs(weighted + int64_t{row} * vectors, results[2]);
      }
#pragma unroll
      for (int distance = 1; distance < kLanes; distance *= 2) {
#pragma unroll
        for (float& term : terms) term += __shfl_xor_sync(kAllLanes, term, distance);
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const int row = first_row + (turn + i) * kRowsApart;
        if (own == 0 && row < rows) dots[row] = terms[i];
      }
    }
  }

 private:
  const ExpertsDownGrad& problem_;
  const Work& work_;
  const int column_;
  const int thread_;
};

}  // namespace te_jax::serving
