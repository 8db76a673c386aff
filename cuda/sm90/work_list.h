#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cc/base/gemm.h"
#include "cc/base/scratch.h"
#include "cc/base/status.h"
#include "cuda/schedule/schedule.h"

namespace te_jax::sm90 {

// The start of the scratch buffer. The table of spans follows it.
struct WorkList {
  int32_t next_item;
  int32_t num_pieced;
  Span pieced[kMaxPartialTiles / 2];  // Copies of the spans that leave partial tiles.

  TE_HOST_DEVICE Span* spans() { return reinterpret_cast<Span*>(this + 1); }
};

// Up to two spans a group, two of zeros, the end, and the 31 that a warp may read past it.
constexpr bool WorkListFits(int64_t groups) {
  return sizeof(WorkList) + (2 * groups + 34) * sizeof(Span) <=
         static_cast<size_t>(GroupedGemmScratchBytes(groups));
}
static_assert(WorkListFits(3) && WorkListFits(kMaxGroups - 1));

enum class UnusedRows { kZero, kSkip };

Status ListProductWork(const Groups& groups, const ProductSchedule& schedule, UnusedRows unused,
                       WorkList* work, cudaStream_t stream);

Status ListWeightGradWork(const GroupedWeightGrad& problem, const WeightGradSchedule& schedule,
                          bool may_use_pieces, WorkList* work, cudaStream_t stream);

}  // namespace te_jax::sm90
