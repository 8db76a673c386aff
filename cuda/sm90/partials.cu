#include "cuda/common/elements.cuh"
#include "cuda/sm90/launch.cuh"
#include "cuda/sm90/partials.h"

namespace te_jax::sm90 {
namespace {

constexpr int kQuadsPerRow = kTileSize / 4;
constexpr int kTilesAtOnce = 8;

// Block r takes row r of every tile, and a thread four columns.
template <typename Out>
__global__ void __launch_bounds__(kQuadsPerRow* kTilesAtOnce, 2)
    AddPartialsKernel(GroupedWeightGrad problem, void* out_up, Strips strips,
                      WeightGradSchedule schedule, const WorkList* work, const float4* partials) {
  cudaGridDependencySynchronize();
  const int row = blockIdx.x, in_tile = 4 * threadIdx.x;
  Out* const result = static_cast<Out*>(in_tile < strips.tile_stride ? problem.out : out_up);
  for (int i = 0; i < work->num_pieced; ++i) {
    const Span span = work->pieced[i];
    const int tiles = span.items / span.pieces;
    for (int index = threadIdx.y; index < tiles; index += kTilesAtOnce) {
      const Tile tile = schedule.TileOf(span, index);
      const int column = strips.InHalf(tile.column, in_tile);
      if (row >= tile.rows.size || column >= problem.n) continue;
      Out* out = result + (tile.group * problem.k + tile.rows.begin + row) * problem.n + column;
      float4 sum = problem.accumulate ? make_float4(out[0], out[1], out[2], out[3]) : float4{};
#pragma unroll 8
      for (int piece = 0; piece < span.pieces; ++piece) {
        const int partial = tile.partial + piece * tiles;
        const float4 part = partials[(partial * kTileSize + row) * kQuadsPerRow + threadIdx.x];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      if constexpr (std::is_same_v<Out, float>) {
        *reinterpret_cast<float4*>(out) = sum;
      } else {
        *reinterpret_cast<uint2*>(out) = {Pack<Out>(sum.x, sum.y), Pack<Out>(sum.z, sum.w)};
      }
    }
  }
}

}  // namespace

Status AddPartials(const GroupedWeightGrad& problem, void* out_up, const Strips& strips,
                   const WeightGradSchedule& schedule, const WorkList* work, const float* partials,
                   cudaStream_t stream) {
  const auto launch = [&](auto element) {
    return LaunchEarly(AddPartialsKernel<decltype(element)>, kTileSize,
                       dim3(kQuadsPerRow, kTilesAtOnce), 0, stream, problem, out_up, strips,
                       schedule, work, reinterpret_cast<const float4*>(partials));
  };
  return problem.out_type == DType::kF32 ? launch(float{})
                                         : WithElementType(problem.out_type, launch);
}

}  // namespace te_jax::sm90
