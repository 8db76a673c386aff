#include <cstdint>

#include "cuda/serving/launch.h"
#include "cuda/serving/listing.cuh"
#include "cuda/serving/product.h"
#include "cuda/serving/serving.h"

namespace te_jax::serving {
namespace {

struct GroupList {
  Groups groups;
  RowTiles tiles;
  bool has_zeros;  // Whether it has tiles for the rows of no group.
};

__global__ void __launch_bounds__(kListThreads) ListGroupsKernel(const GroupList p) {
  __shared__ int64_t row_totals[kListWarps];
  __shared__ int32_t tile_totals[kListWarps];
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();

  const Groups& groups = p.groups;
  const int32_t first = groups.First();
  int64_t earlier = 0;
  for (int32_t i = threadIdx.x; i < first; i += kListThreads) earlier += groups.Size(i);
  SumBefore(int64_t{earlier}, row_totals, &earlier);
  __syncthreads();

  // The rows before the groups count as group -1, and those after them as one more.
  int64_t rows_done = 0;
  int32_t tiles_done = 0;
  for (int32_t start = -1; start <= groups.count; start += kListThreads) {
    const int32_t group = start + threadIdx.x;
    const bool is_real = group >= 0 && group < groups.count;
    const int64_t size = is_real ? groups.Size(first + group) : group < 0 ? earlier : groups.rows;
    int64_t all_rows;
    const int64_t before = rows_done + SumBefore(size, row_totals, &all_rows);
    const int32_t first_row = Min<int64_t>(before, groups.rows);
    const int32_t rows = Min<int64_t>(size, groups.rows - first_row);
    const int32_t count = is_real || p.has_zeros ? CeilDiv(rows, p.tiles.rows) : 0;
    int32_t all_tiles;
    RowTile* list = p.tiles.list + tiles_done + SumBefore(count, tile_totals, &all_tiles);
    ListGroup(list, count, is_real ? group : RowTile::kNoGroup, first_row, rows);
    rows_done += all_rows;
    tiles_done += all_tiles;
  }
  EndList(p.tiles, tiles_done);
}

}  // namespace

Status Launch(const FourBitGemm& problem, int sm_margin, cudaStream_t stream) {
  const Groups& groups = problem.groups;
  if (groups.rows == 0) return Status::Ok();
  const int rows = TileRowsFor({&problem.product}, groups.rows / Max(1, groups.num_sizes));
  const RowTiles tiles{problem.tiles, int32_t(MostRowTiles(groups.count + 2, groups.rows, rows)),
                       rows};
  ReadyProduct product;
  TE_RETURN_IF_ERROR(product.Prepare(problem.product, tiles, sm_margin, Order::kAlone));
  const GroupList list{groups, tiles, problem.product.out && !problem.product.act};
  TE_RETURN_IF_ERROR(LaunchEarly(ListGroupsKernel, {1, kListThreads}, list, stream));
  return product.Launch(stream);
}

}  // namespace te_jax::serving
