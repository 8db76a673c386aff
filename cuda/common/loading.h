#pragma once

#include <cstdint>

#include "cc/base/status.h"

// CUDA loads a kernel at its first launch, and loading can wait for everything that runs on the
// device while it holds a lock of the driver's. If a collective runs there, and its peer needs that
// lock to launch, neither ends. So kernels are loaded before a program starts.
namespace te_jax {

// Loads every kernel of this library onto the calling thread's current device. Only the first call
// for a device is slow.
Status LoadKernels();

// The kernels in this library.
int64_t KernelCount();

// Those that `LoadKernels` has loaded, summed over the devices.
int64_t LoadedKernelCount();

}  // namespace te_jax
