#pragma once

#include "cc/base/status.h"

namespace te_jax {

struct DeviceInfo {
  int ordinal;
  int compute_capability;  // 90 for 9.0
  int sm_count;
};

// Describes the calling thread's current device. Only the first call for a device is slow.
Status CurrentDevice(DeviceInfo* info);

}  // namespace te_jax
