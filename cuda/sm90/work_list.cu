#include <cub/block/block_scan.cuh>

#include "cuda/sm90/launch.cuh"
#include "cuda/sm90/work_list.h"

namespace te_jax::sm90 {
namespace {

// One block lists the work, a thread to a group, in batches of this many groups.
constexpr int kBatch = 256;

template <typename T>
struct Sums {
  T before;  // Of the lower threads.
  T total;
};

template <typename T>
__device__ Sums<T> SumOverBlock(T value) {
  using Scan = cub::BlockScan<T, kBatch, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  Sums<T> sums;
  Scan(storage).ExclusiveSum(value, sums.before, sums.total);
  __syncthreads();
  return sums;
}

// Hands each thread the rows of one local group, batch after batch.
class GroupWalker {
 public:
  __device__ explicit GroupWalker(const Groups& groups) : groups_(groups), first_(groups.First()) {
    if (first_ > 0) end_ = SumOfSizes(0, first_);
  }

  // The row at which the groups so far end.
  __device__ int32_t end() const { return Cut(end_); }

  __device__ int32_t RowsOfAllLocalGroups() const {
    return Cut(end_ + SumOfSizes(first_, first_ + groups_.count)) - end();
  }

  __device__ Range Next(int32_t group) {
    const int64_t size = group < groups_.count ? groups_.Size(first_ + group) : 0;
    const Sums<int64_t> sums = SumOverBlock(size);
    const int32_t begin = Cut(end_ + sums.before), end = Cut(end_ + sums.before + size);
    end_ += sums.total;
    return {begin, end - begin};
  }

 private:
  __device__ int32_t Cut(int64_t row) const { return Min<int64_t>(row, groups_.rows); }

  __device__ int64_t SumOfSizes(int32_t begin, int32_t end) const {
    int64_t sum = 0;
    for (int32_t i = begin + threadIdx.x; i < end; i += kBatch) sum += groups_.Size(i);
    return SumOverBlock(sum).total;
  }

  const Groups groups_;
  const int32_t first_;
  int64_t end_ = 0;
};

// Appends each thread's span, unless it has no items.
class SpanWriter {
 public:
  __device__ explicit SpanWriter(Span* table) : table_(table) {}

  __device__ int32_t spans() const { return counts_ >> 32; }

  // With `numbers_partials`, a span's first partial tile is the number of its first item.
  __device__ void Append(Span& span, bool numbers_partials = false) {
    // One scan counts both: the spans in the high word and the items in the low one.
    const Sums<int64_t> sums = SumOverBlock(span.items ? (int64_t{1} << 32) + span.items : 0);
    const int64_t before = counts_ + sums.before;
    counts_ += sums.total;
    if (numbers_partials) span.first_partial = before;
    span.end_item = static_cast<int32_t>(before) + span.items;
    if (span.items) table_[before >> 32] = span;
  }

  __device__ void Close() {
    if (threadIdx.x == 0) table_[spans()] = Span{INT32_MAX, 0};
  }

 private:
  Span* const table_;
  int64_t counts_ = 0;
};

__device__ void BeginListing(WorkList* work) {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
  if (threadIdx.x == 0) work->next_item = 0;
}

__global__ void __launch_bounds__(kBatch)
    ListProductWorkKernel(Groups groups, ProductSchedule schedule, UnusedRows unused,
                          WorkList* work) {
  BeginListing(work);
  GroupWalker walker(groups);
  SpanWriter writer(work->spans());
  const Range head{0, walker.end()};
  for (int32_t batch = 0; batch < groups.count; batch += kBatch) {
    const int32_t group = batch + threadIdx.x;
    const Range rows = walker.Next(group);
    Span span{0, schedule.Items(rows.size), group, rows};
    writer.Append(span);
  }
  const Range tail{walker.end(), groups.rows - walker.end()};
  if (unused == UnusedRows::kZero && head.size + tail.size > 0) {
    const Range rows = threadIdx.x == 0 ? head : threadIdx.x == 1 ? tail : Range{};
    Span span{0, schedule.Items(rows.size), kNoGroup, rows};
    writer.Append(span);
  }
  writer.Close();
}

// Reorders the first `count` threads' spans: the longest first, and ties in their old order.
__device__ Span SortLongestFirst(const Span& own, int32_t count) {
  __shared__ int32_t sizes[kBatch];
  __shared__ alignas(Span) char storage[kBatch * sizeof(Span)];
  Span* sorted = reinterpret_cast<Span*>(storage);
  const int32_t self = threadIdx.x;
  sizes[self] = own.rows.size;
  __syncthreads();
  int32_t rank = 0;
#pragma unroll 8
  for (int32_t i = 0; i < count; ++i) rank += sizes[i] + (i < self) > own.rows.size;
  sorted[self < count ? rank : self] = own;
  __syncthreads();
  return sorted[self];
}

__global__ void __launch_bounds__(kBatch)
    ListWeightGradWorkKernel(Groups groups, WeightGradSchedule schedule, bool may_use_pieces,
                             bool skip_empty, WorkList* work) {
  BeginListing(work);
  GroupWalker walker(groups);
  SpanWriter writer(work->spans()), pieced_writer(work->pieced);
  const int32_t all_rows = may_use_pieces ? walker.RowsOfAllLocalGroups() : 0;
  for (int32_t batch = 0; batch < groups.count; batch += kBatch) {
    const int32_t group = batch + threadIdx.x, batch_begin = walker.end();
    const Range rows = walker.Next(group);
    const bool wanted = group < groups.count && (rows.size > 0 || !skip_empty);
    Span whole = SortLongestFirst(Span{0, wanted ? schedule.Tiles() : 0, group, rows},
                                  Min(kBatch, groups.count - batch));

    const int32_t late =
        may_use_pieces ? schedule.LateTiles(whole.rows.size, threadIdx.x, all_rows) : 0;
    if (!__syncthreads_or(late)) {
      writer.Append(whole);
      continue;
    }
    const int64_t late_rows = SumOverBlock(int64_t{late} * whole.rows.size).total;
    const int32_t partials = int64_t{kMaxPartialTiles} * (walker.end() - batch_begin) / all_rows;
    Span pieced{0,
                0,
                whole.group,
                whole.rows,
                whole.items - late,
                schedule.Pieces(whole.rows.size, late_rows, partials)};
    if (pieced.pieces > 1) {
      pieced.items = late * pieced.pieces;
      whole.items -= late;
    }
    pieced_writer.Append(pieced, /*numbers_partials=*/true);
    writer.Append(whole);
    writer.Append(pieced);
  }
  writer.Close();
  if (threadIdx.x == 0) work->num_pieced = pieced_writer.spans();
}

}  // namespace

Status ListProductWork(const Groups& groups, const ProductSchedule& schedule, UnusedRows unused,
                       WorkList* work, cudaStream_t stream) {
  return LaunchEarly(ListProductWorkKernel, 1, kBatch, 0, stream, groups, schedule, unused, work);
}

Status ListWeightGradWork(const GroupedWeightGrad& problem, const WeightGradSchedule& schedule,
                          bool may_use_pieces, WorkList* work, cudaStream_t stream) {
  return LaunchEarly(ListWeightGradWorkKernel, 1, kBatch, 0, stream, problem.groups, schedule,
                     may_use_pieces, problem.accumulate, work);
}

}  // namespace te_jax::sm90
