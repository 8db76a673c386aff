#pragma once

#include <cstdint>

#include "cc/base/experts.h"
#include "cuda/common/activation_gradient.cuh"
#include "cuda/common/elements.cuh"
#include "cuda/sm90/activation_epilogue.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace te_jax::sm90 {

// Takes the activation's gradient on a share of up to 128 rows and 256 columns. A warp has every
// fourth row, and a lane one vector of it. The pre-activations come from memory, so the warp asks
// L2 for them a chunk ahead and loads them a row ahead.
template <typename T>
struct DownGradEpilogue : ActivationEpilogue<DownGradEpilogue<T>, ExpertsDownGrad> {
  using ActivationEpilogue<DownGradEpilogue, ExpertsDownGrad>::problem;

  template <typename Function, int kWarps, typename Receiver>
  __device__ __forceinline__ void DrainAs(const Share& share, int warp, Receiver& receiver) const {
    using G = typename Receiver::G;
    static_assert(G::kMaxHeight == kWarps * kWarpSize, "a lane holds one row's weight");
    constexpr int kHalves = Function::kHalves;
    const int vectors = problem.expert_size / kVectorSize;
    const int vector = share.tile.column * kWarpSize + Lane();
    const int rows = vector < vectors ? share.rows.size : 0;
    const auto index = [&](int row, int half) {
      return (int64_t{share.rows.begin + row} * kHalves + half) * vectors + vector;
    };
    const auto* pre = static_cast<const Vector*>(problem.pre);
    const auto prefetch = [&](int row) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (row < rows) asm volatile("prefetch.global.L2 [%0];" ::"l"(pre + index(row, half)));
      }
    };
    Vector next[kHalves] = {};
    const auto load = [&](int row) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (row < rows) next[half] = __ldcs(pre + index(row, half));
      }
    };

    load(warp);
#pragma unroll 1
    for (int row = warp + kWarps; row < G::kChunkRows; row += kWarps) prefetch(row);
    const float weights =
        WeightOfRow(problem, share.rows.begin, share.rows.size, warp + kWarps * Lane());
    for (int top = 0; top < share.rows.size; top += G::kChunkRows) {
      receiver.Acquire();
#pragma unroll 1
      for (int row = top + warp; row < top + G::kChunkRows; row += kWarps) {
        Floats g = Widen<T>(receiver.Read(row - top, Lane()));
        const float weight = __shfl_sync(kAllLanes, weights, row / kWarps);
        Floats gate = Widen<T>(next[0]), up = Widen<T>(next[kHalves - 1]);
        load(row + kWarps);
        prefetch(row + G::kChunkRows);
        const float dot =
            TakeGradient<Function>(problem.activation.parameters, weight, g, gate, up);
        // The row has been read, so its first 128 bytes are free to hold the lanes' terms.
        __syncwarp();
        reinterpret_cast<float*>(receiver.Strip(0))[(row - top) * kWarpSize + Lane()] =
            row < rows ? dot : 0;
        if (row >= rows) continue;
        const int64_t sorted_row = share.rows.begin + row;
        auto* dpre = static_cast<Vector*>(problem.dpre);
        __stcs(dpre + index(row, 0), Narrow<T>(gate));
        if (kHalves == 2) __stcs(dpre + index(row, 1), Narrow<T>(up));
        __stcs(static_cast<Vector*>(problem.weighted_act) + sorted_row * vectors + vector,
               Narrow<T>(g));
      }
      __syncwarp();
      StoreDots(share, top, warp + kWarps * (Lane() / 4), receiver.Strip(0));
      receiver.Release();
    }
  }

 private:
  // Four lanes add up the terms of one row of the chunk, two to each part. Summing once a chunk
  // spares every row a chain of shuffles, each of which would queue behind wgmma's reads.
  __device__ void StoreDots(const Share& share, int top, int chunk_row, const Vector* terms) const {
    static_assert(kColumnsPerPart == kTileSize / 2);
    const auto* own = reinterpret_cast<const float4*>(terms) + chunk_row * 8 + Lane() % 4 * 2;
    const float4 a = own[0], b = own[1];
    float dot = a.x + a.y + a.z + a.w + b.x + b.y + b.z + b.w;
    dot += __shfl_xor_sync(kAllLanes, dot, 1);
    const int64_t part = 2 * share.tile.column + Lane() % 4 / 2;
    const int row = top + chunk_row;
    if (Lane() % 2 == 0 && row < share.rows.size && part * kColumnsPerPart < problem.expert_size) {
      problem.dweight_parts[part * problem.groups.rows + share.rows.begin + row] = dot;
    }
  }
};

}  // namespace te_jax::sm90
