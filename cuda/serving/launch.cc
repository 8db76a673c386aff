#include "cuda/serving/launch.h"

#include <set>
#include <utility>

#include "cuda/common/cuda_status.h"
#include "cuda/common/device.h"

namespace te_jax::serving {
namespace {

// An SM runs kernels side by side only if they divide its memory alike, so all ask for the most.
Status PreferSharedMemory(const void* kernel, bool is_dynamic) {
  DeviceInfo device;
  TE_RETURN_IF_ERROR(CurrentDevice(&device));
  // Setting them at every call would add to the host's time.
  thread_local std::set<std::pair<int, const void*>> done;
  if (done.count({device.ordinal, kernel})) return Status::Ok();
  if (is_dynamic) {
    TE_RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes - kSystemBytes));
  }
  TE_RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(
      kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
  done.insert({device.ordinal, kernel});
  return Status::Ok();
}

}  // namespace

Status LaunchEarly(const void* kernel, const Grid& grid, const void* parameter,
                   cudaStream_t stream) {
  TE_RETURN_IF_ERROR(PreferSharedMemory(kernel, grid.shared_bytes > 0));
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes), stream, &early, 1};
  void* arguments[] = {const_cast<void*>(parameter)};
  return ToStatus(cudaLaunchKernelExC(&config, kernel, arguments), "Launching a serving kernel");
}

}  // namespace te_jax::serving
