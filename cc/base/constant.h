#pragma once

#include <type_traits>

#include "cc/base/host_device.h"

// A lambda that touches registers of its caller must be inlined, or they move to local memory.
#define TE_INLINE __attribute__((always_inline))

namespace te_jax {

// Calls `function` with `value`, which lies in [kLow, kHigh], as a compile-time constant.
template <int kLow, int kHigh, typename Function>
TE_HOST_DEVICE void WithConstant(int value, Function function) {
  if constexpr (kLow == kHigh) {
    function(std::integral_constant<int, kLow>());
  } else if (constexpr int kMiddle = (kLow + kHigh) / 2; value <= kMiddle) {
    WithConstant<kLow, kMiddle>(value, function);
  } else {
    WithConstant<kMiddle + 1, kHigh>(value, function);
  }
}

}  // namespace te_jax
