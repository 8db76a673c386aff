#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cc/base/serving/problems.h"
#include "cc/base/status.h"

namespace te_jax::serving {

// The part of a FewTokens that its sort needs.
struct SlotSort {
  int32_t* row_slots;
  int32_t* slot_rows;
  RowTiles tiles;
  int32_t slots;
  int32_t experts;
};

// For a single token it does the sort too.
Status LaunchRouter(const FewTokensRouter& router, const SlotSort& sort, cudaStream_t stream);

}  // namespace te_jax::serving
