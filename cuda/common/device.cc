#include "cuda/common/device.h"

#include <cuda_runtime_api.h>

#include <map>

#include "cuda/common/cuda_status.h"

namespace te_jax {
namespace {

Status Query(int device, DeviceInfo* info) {
  int major, minor;
  TE_RETURN_IF_CUDA_ERROR(
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  TE_RETURN_IF_CUDA_ERROR(
      cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  TE_RETURN_IF_CUDA_ERROR(
      cudaDeviceGetAttribute(&info->sm_count, cudaDevAttrMultiProcessorCount, device));
  info->ordinal = device;
  info->compute_capability = 10 * major + minor;
  return Status::Ok();
}

}  // namespace

Status CurrentDevice(DeviceInfo* info) {
  // One cache for each thread, so that launches on different devices share no lock.
  thread_local std::map<int, DeviceInfo> known;
  int device;
  TE_RETURN_IF_CUDA_ERROR(cudaGetDevice(&device));
  if (auto found = known.find(device); found != known.end()) {
    *info = found->second;
    return Status::Ok();
  }
  TE_RETURN_IF_ERROR(Query(device, info));
  known.emplace(device, *info);
  return Status::Ok();
}

}  // namespace te_jax
