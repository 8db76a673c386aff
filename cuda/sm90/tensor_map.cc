#include "cuda/sm90/tensor_map.h"

#include <cuda_runtime_api.h>

#include <string>

namespace te_jax::sm90 {
namespace {

using Encoder = decltype(&cuTensorMapEncodeTiled);

// Asking the runtime for it keeps libcuda out of the link, so the library loads with no driver.
Encoder FindEncoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Encoder>(function);
}

}  // namespace

Status EncodeTensorMap(const MatrixStack& stack, int box_rows, CUtensorMap* map) {
  static const Encoder encode = FindEncoder();
  if (!encode) return Status::Internal("The CUDA driver has no cuTensorMapEncodeTiled");

  constexpr int64_t kElementBytes = 2;
  const cuuint64_t sizes[] = {cuuint64_t(stack.columns), cuuint64_t(stack.rows),
                              cuuint64_t(stack.count)};
  const cuuint64_t strides[] = {cuuint64_t(stack.row_stride * kElementBytes),
                                cuuint64_t(stack.stride * kElementBytes)};
  const cuuint32_t box[] = {64, cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUresult result =
      encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(stack.data), sizes, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return Status::Ok();
  return Status::Internal("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
}

}  // namespace te_jax::sm90
