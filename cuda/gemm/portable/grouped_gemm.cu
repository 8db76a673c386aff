#include <cub/block/block_scan.cuh>
#include <string>

#include "cuda/common/cuda_status.h"
#include "cuda/common/device.h"
#include "cuda/gemm/portable/grouped_gemm.h"
#include "cuda/gemm/portable/kernels.h"
#include "cuda/gemm/portable/schedule.h"

namespace te_jax::portable {
namespace {

constexpr int kScanThreads = 256;

// One block turns the untrusted sizes into the tables of `segments`.
__global__ void __launch_bounds__(kScanThreads)
    FindSegments(const Groups groups, const Segments segments) {
  using Scan = cub::BlockScan<int32_t, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  // Returns the sum over the earlier threads and calls, and adds this call's to `total`.
  const auto prefix = [&](int32_t value, int32_t& total) {
    const auto add = [&](int32_t a, int32_t b) { return groups.Add(a, b); };
    int32_t before, sum;
    Scan(storage).ExclusiveScan(value, before, total, add, sum);
    total = add(total, sum);
    __syncthreads();
    return before;
  };

  const int32_t thread = threadIdx.x, first_group = groups.First();
  int32_t skipped_rows = 0;
  for (int32_t base = 0; base < first_group; base += kScanThreads) {
    prefix(base + thread < first_group ? groups.Size(base + thread) : 0, skipped_rows);
  }

  // There are no more tiles than rows, so the saturating sum serves both.
  int32_t rows_so_far = 0, tiles_so_far = 0;
  for (int32_t base = 0; base <= segments.count; base += kScanThreads) {
    const int32_t segment = base + thread;
    const int32_t size = segments.IsGroup(segment)
                             ? groups.Size(first_group + Segments::GroupOf(segment))
                         : segment == 0 ? skipped_rows
                                        : groups.rows;
    const int32_t first_row = prefix(size, rows_so_far);
    const int32_t rows = groups.Add(first_row, size) - first_row;
    const int32_t first_row_tile = prefix(CeilDiv(rows, kTileSize), tiles_so_far);
    if (segment <= segments.count) {
      segments.first_row[segment] = first_row;
      segments.first_row_tile[segment] = first_row_tile;
    }
  }
}

template <typename Problem>
Status SegmentAndLaunch(const Problem& problem, void* scratch, cudaStream_t stream) {
  DeviceInfo device;
  TE_RETURN_IF_ERROR(CurrentDevice(&device));
  if (device.compute_capability < 80) {
    return Status::InvalidArgument("the V2 grouped GEMM needs SM80 or later, but this GPU is SM" +
                                   std::to_string(device.compute_capability));
  }
  const Segments segments = Segments::In(scratch, problem.groups);
  FindSegments<<<1, kScanThreads, 0, stream>>>(problem.groups, segments);
  TE_RETURN_IF_ERROR(ToStatus(cudaGetLastError(), "finding the portable grouped GEMM's segments"));
  switch (problem.in_type) {
    case DType::kBF16:
      return Kernels<__nv_bfloat16>::Launch(problem, segments, stream);
    case DType::kF16:
      return Kernels<__half>::Launch(problem, segments, stream);
    case DType::kF32:
      return Kernels<float>::Launch(problem, segments, stream);
    default:
      return Status::InvalidArgument("the V2 grouped GEMM does not take F64");
  }
}

}  // namespace

Status Launch(const GroupedGemm& problem, void* scratch, cudaStream_t stream) {
  if (problem.groups.rows == 0 || problem.n == 0) return Status::Ok();
  return SegmentAndLaunch(problem, scratch, stream);
}

Status Launch(const GroupedWeightGrad& problem, void* scratch, cudaStream_t stream) {
  if (problem.groups.count == 0 || problem.k == 0 || problem.n == 0) return Status::Ok();
  return SegmentAndLaunch(problem, scratch, stream);
}

}  // namespace te_jax::portable
