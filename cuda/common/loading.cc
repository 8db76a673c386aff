#include "cuda/common/loading.h"

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <vector>

#include "cuda/common/cuda_status.h"

namespace te_jax {
namespace {

// Complete once the library's static initialisers have run.
std::vector<const void*>& Kernels() {
  static auto* kernels = new std::vector<const void*>;
  return *kernels;
}

std::mutex mutex;
auto& loaded_by_device = *new std::map<int, int64_t>;

}  // namespace

Status LoadKernels() {
  int device;
  TE_RETURN_IF_CUDA_ERROR(cudaGetDevice(&device));
  if (const std::lock_guard lock(mutex); loaded_by_device.count(device)) return Status::Ok();

  // Not under the lock: this can wait for a collective whose other ranks have yet to pass here.
  int64_t loaded = 0;
  for (const void* kernel : Kernels()) {
    cudaFuncAttributes attributes;
    loaded += cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess;
  }
  // A kernel for another architecture does not load, which is an error only if it is launched.
  cudaGetLastError();

  const std::lock_guard lock(mutex);
  loaded_by_device[device] = loaded;
  return Status::Ok();
}

int64_t KernelCount() { return Kernels().size(); }

int64_t LoadedKernelCount() {
  const std::lock_guard lock(mutex);
  int64_t total = 0;
  for (const auto& [device, loaded] : loaded_by_device) total += loaded;
  return total;
}

}  // namespace te_jax

// CUDA cannot list a program's kernels. But nvcc's objects announce each to the runtime through
// this function of crt/host_runtime.h, and the linker's --wrap sends those calls through here.
extern "C" {

void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*, uint3*,
                                   dim3*, dim3*, int*);

void __wrap___cudaRegisterFunction(void** binary, const char* kernel, char* symbol,
                                   const char* name, int thread_limit, uint3* thread, uint3* block,
                                   dim3* block_size, dim3* grid_size, int* warp_size) {
  te_jax::Kernels().push_back(kernel);
  __real___cudaRegisterFunction(binary, kernel, symbol, name, thread_limit, thread, block,
                                block_size, grid_size, warp_size);
}

}  // extern "C"
