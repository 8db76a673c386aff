#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cc/base/dtype.h"
#include "cc/base/status.h"

namespace te_jax::v1 {

// Copies `row`, of `columns` elements, to each row of `out`. Both extents must be positive.
Status RepeatRow(const void* row, void* out, int64_t rows, int64_t columns, DType type,
                 cudaStream_t stream);

}  // namespace te_jax::v1
