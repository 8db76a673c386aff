#include <cstdint>

#include "cuda/common/elements.cuh"
#include "cuda/serving/launch.h"
#include "cuda/serving/listing.cuh"
#include "cuda/serving/product.h"
#include "cuda/serving/router.h"
#include "cuda/serving/serving.h"

// The experts of a few tokens: a sort, two products and a sum. Each starts while the one before it
// runs, and the second product loads weights all that time.
namespace te_jax::serving {
namespace {

constexpr int kSumThreads = 128;
constexpr int kVectorSize = 8;

struct Sorting {
  const int32_t* expert_ids;
  SlotSort sort;
};

// Gives each used slot a row among those of its expert. The order within an expert is left to
// chance, since a row's result does not depend on its place.
__global__ void __launch_bounds__(kListThreads) FewTokensSortKernel(const Sorting p) {
  __shared__ int32_t counts[FewTokens::kMostExperts];  // Then each expert's first row.
  __shared__ int32_t totals[kListWarps];
  const SlotSort& sort = p.sort;
  cudaTriggerProgrammaticLaunchCompletion();
  for (int i = threadIdx.x; i < FewTokens::kMostExperts; i += kListThreads) counts[i] = 0;
  __syncthreads();
  cudaGridDependencySynchronize();

  constexpr int kTurns = FewTokens::kMostSlots / kListThreads, kTileShift = 16;
  static_assert(FewTokens::kMostSlots % kListThreads == 0 &&
                FewTokens::kMostSlots < 1 << (kTileShift - 1));
  int32_t experts[kTurns], places[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int slot = turn * kListThreads + threadIdx.x;
    experts[turn] = slot < sort.slots ? p.expert_ids[slot] : -1;
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (experts[turn] >= sort.experts) experts[turn] = -1;
    if (experts[turn] >= 0) places[turn] = atomicAdd(&counts[experts[turn]], 1);
  }
  __syncthreads();

  // One sum counts both: the rows in its low half, and the tiles in its high half.
  int32_t done = 0;
#pragma unroll 1
  for (int first = 0; first < sort.experts; first += kListThreads) {
    const int expert = first + threadIdx.x;
    const int32_t rows = counts[expert], count = CeilDiv(rows, sort.tiles.rows);
    int32_t total;
    const int32_t before = done + SumBefore(rows + (count << kTileShift), totals, &total);
    const int32_t first_row = counts[expert] = before % (1 << kTileShift);
    ListGroup(sort.tiles.list + (before >> kTileShift), count, expert, first_row, rows);
    done += total;
    __syncthreads();
  }
  EndList(sort.tiles, done >> kTileShift);

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int slot = turn * kListThreads + threadIdx.x;
    const int32_t row = experts[turn] < 0 ? -1 : counts[experts[turn]] + places[turn];
    if (slot < sort.slots) sort.slot_rows[slot] = row;
    if (row >= 0) sort.row_slots[row] = slot;
  }
}

struct Summing {
  const uint4* rows;
  const int32_t* slot_rows;
  const float* weights;
  uint4* y;
  int32_t tokens;
  int32_t top_k;
  int32_t vectors;  // In a row
};

template <typename T>
__global__ void __launch_bounds__(kSumThreads) FewTokensSumKernel(const Summing p) {
  constexpr int kTerms = 8;
  const uint32_t thread = blockIdx.x * kSumThreads + threadIdx.x;
  const int32_t token = thread / p.vectors, vector = thread % p.vectors;
  if (token >= p.tokens) return;
  Floats sums = {};
#pragma unroll 1
  for (int32_t first = 0; first < p.top_k; first += kTerms) {
    // The first product has waited for these, so they can be read before the second ends.
    int32_t rows[kTerms];
    float weights[kTerms];
#pragma unroll
    for (int j = 0; j < kTerms; ++j) {
      const int32_t slot = token * p.top_k + Min(first + j, p.top_k - 1);
      rows[j] = first + j < p.top_k ? __ldcg(p.slot_rows + slot) : -1;
      weights[j] = p.weights ? __ldcg(p.weights + slot) : 1;
    }
    cudaGridDependencySynchronize();
    uint4 terms[kTerms];
#pragma unroll
    for (int j = 0; j < kTerms; ++j) {
      terms[j] = rows[j] < 0 ? uint4{} : __ldcg(p.rows + int64_t{rows[j]} * p.vectors + vector);
    }
#pragma unroll
    for (int j = 0; j < kTerms; ++j) {
      const Floats term = Widen<T>(terms[j]);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) sums[i] += (rows[j] < 0 ? 0 : weights[j]) * term[i];
    }
  }
  p.y[thread] = Narrow<T>(sums);
}

Status LaunchSum(const FewTokens& p, cudaStream_t stream) {
  const Summing sum{static_cast<const uint4*>(p.down.out),
                    p.slot_rows,
                    p.weights,
                    static_cast<uint4*>(p.y),
                    p.up.row_slots.tokens,
                    p.up.row_slots.top_k,
                    int32_t(p.down.Width() / kVectorSize)};
  const Grid grid{CeilDiv(sum.tokens * sum.vectors, kSumThreads), kSumThreads};
  return WithElementType(p.down.type, [&](auto element) {
    return LaunchEarly(FewTokensSumKernel<decltype(element)>, grid, sum, stream);
  });
}

}  // namespace

Status Launch(const FewTokens& p, const FewTokensRouter* router, int sm_margin,
              cudaStream_t stream) {
  const int rows = TileRowsFor({&p.up, &p.down}, p.Slots() / p.all_experts);
  const RowTiles tiles{p.tiles, int32_t(MostRowTiles(p.Experts(), p.Slots(), rows)), rows};
  ReadyProduct up, down;
  TE_RETURN_IF_ERROR(up.Prepare(p.up, tiles, sm_margin, Order::kFirst));
  TE_RETURN_IF_ERROR(down.Prepare(p.down, tiles, sm_margin, Order::kSecond, &up));

  const SlotSort sort{p.row_slots, p.slot_rows, tiles, p.Slots(), p.Experts()};
  if (router) TE_RETURN_IF_ERROR(LaunchRouter(*router, sort, stream));
  if (!router || router->route.tokens > 1) {
    TE_RETURN_IF_ERROR(
        LaunchEarly(FewTokensSortKernel, {1, kListThreads}, Sorting{p.expert_ids, sort}, stream));
  }
  TE_RETURN_IF_ERROR(up.Launch(stream));
  TE_RETURN_IF_ERROR(down.Launch(stream));
  return LaunchSum(p, stream);
}

}  // namespace te_jax::serving
