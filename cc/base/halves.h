#pragma once

#include <cstdint>

#include "cc/base/host_device.h"

namespace te_jax {

// Two views that stand for a gate and an up half, however they are stored. Each is made of runs of
// `run` consecutive elements, one every `stride` elements.
struct Halves {
  const void* gate;
  const void* up;
  int64_t stride;

  // One array, in which each run of the gate is followed by the up half's.
  static Halves Joined(const void* data, int64_t run, int element_bytes) {
    return {data, static_cast<const char*>(data) + run * element_bytes, 2 * run};
  }
  static Halves Separate(const void* gate, const void* up, int64_t run) { return {gate, up, run}; }
  // Without a gate, both views show the whole array.
  static Halves Ungated(const void* data, int64_t run) { return {data, data, run}; }

  TE_HOST_DEVICE const void* operator[](int half) const { return half ? up : gate; }
};

}  // namespace te_jax
