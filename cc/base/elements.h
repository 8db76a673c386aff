#pragma once

#include <cstdint>

#include "cc/base/dtype.h"
#include "cc/base/host_device.h"

namespace te_jax {

// The address of element `index` of an untyped array.
TE_HOST_DEVICE const void* ElementAt(const void* array, DType type, int64_t index) {
  return static_cast<const char*>(array) + index * SizeOf(type);
}

TE_HOST_DEVICE void* ElementAt(void* array, DType type, int64_t index) {
  return static_cast<char*>(array) + index * SizeOf(type);
}

}  // namespace te_jax
