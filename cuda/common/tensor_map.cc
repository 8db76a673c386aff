#include "cuda/common/tensor_map.h"

#include <cuda_runtime_api.h>

#include <string>

namespace te_jax {
namespace {

using Encoder = decltype(&cuTensorMapEncodeTiled);

// Asking the runtime for it keeps libcuda out of the link, so the library loads with no driver.
Encoder FindEncoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Encoder>(function);
}

}  // namespace

Status EncodeTensorMap(const Boxes& b, CUtensorMap* map) {
  static const Encoder encode = FindEncoder();
  if (!encode) return Status::Internal("The CUDA driver has no cuTensorMapEncodeTiled");

  const auto type = b.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : b.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                           : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const cuuint64_t sizes[] = {cuuint64_t(b.columns), cuuint64_t(b.rows), cuuint64_t(b.count)};
  const cuuint64_t strides[] = {cuuint64_t(b.row_stride * b.element_bytes),
                                cuuint64_t(b.stride * b.element_bytes)};
  const cuuint32_t box[] = {cuuint32_t(b.box_columns), cuuint32_t(b.box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUresult result =
      encode(map, type, 3, const_cast<void*>(b.data), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             b.is_swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, b.promotion,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return Status::Ok();
  return Status::Internal("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
}

}  // namespace te_jax
