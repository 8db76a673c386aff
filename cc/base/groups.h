#pragma once

#include <cstdint>

#include "cc/base/host_device.h"

namespace te_jax {

inline constexpr int32_t kMaxGroups = 16384;
inline constexpr int32_t kMaxRows = 1 << 30;

// How the rows of a matrix divide into consecutive groups. The pointers are in the memory of the
// device that computes, and their values are not trusted: negative sizes count as 0, and sizes
// that add up past `rows` are cut there.
//
// The matrices cover `count` of the groups, from `*offset` on. Local group g is group
// `*offset + g`, and is empty if there is no such group.
struct Groups {
  const int32_t* sizes;   // [num_sizes]
  const int32_t* offset;  // One value, or null for 0.
  int32_t num_sizes;
  int32_t count;
  int32_t rows;

  // The index in `sizes` of local group 0, brought into a range where sums cannot overflow.
  TE_HOST_DEVICE int32_t First() const { return offset ? Max(-count, Min(*offset, num_sizes)) : 0; }

  // The size of any group, real or not, before the cut at `rows`.
  TE_HOST_DEVICE int32_t Size(int32_t index) const {
    return index >= 0 && index < num_sizes ? Max(0, Min(sizes[index], rows)) : 0;
  }

  // Adds two row counts in [0, rows], saturating at `rows`. It is associative, so scans can use it.
  TE_HOST_DEVICE int32_t Add(int32_t a, int32_t b) const { return a + Min(b, rows - a); }
};

}  // namespace te_jax
