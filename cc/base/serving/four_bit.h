#pragma once

#include <cstdint>

#include "cc/base/host_device.h"

// MXFP4 and INT4. A matrix [K, N] is cut along K into groups of 32 weights, each with one scale,
// and is stored as words [K / 32, N, 4] and scales [K / 32, N]. A weight is its value times its
// scale, rounded to the type of the rows that it multiplies. Bits 16 h + 4 j of a group's word t
// hold the code of its weight 8 j + 2 t + h. te_jax/_src/formats/four_bit.py has the same.
namespace te_jax::four_bit {

inline constexpr int kGroup = 32;
inline constexpr int kWords = 4;
inline constexpr int kGroupBytes = kWords * sizeof(uint32_t);

// An INT4 code is its value plus this.
inline constexpr int kInt4Offset = 8;

// The codes of a word's weights for `j`, each as the bf16 of its e2m1 value times 2^-126. One
// multiplication copies a code both to the sign and to the bottom of the exponent.
TE_HOST_DEVICE constexpr uint32_t TinyE2m1Pair(uint32_t word, int j) {
  const int low = 4 * (j % 2);
  const uint32_t codes = word >> 8 * (j / 2) & 0x000F000Fu << low;
  return codes * (0x1040u >> low) & 0x81C081C0u;
}

// The same for INT4, each as the bf16 of 128 plus its code.
TE_HOST_DEVICE constexpr uint32_t BiasedInt4Pair(uint32_t word, int j) {
  return (word >> 4 * j & 0x000F000Fu) | 0x43004300u;
}

}  // namespace te_jax::four_bit
