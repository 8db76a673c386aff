#pragma once

#include "cc/base/host_device.h"

namespace te_jax {

enum class DType { kF16, kBF16, kF32, kF64 };

TE_HOST_DEVICE constexpr int SizeOf(DType dtype) {
  return dtype == DType::kF64 ? 8 : dtype == DType::kF32 ? 4 : 2;
}

}  // namespace te_jax
