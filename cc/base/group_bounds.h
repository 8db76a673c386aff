#pragma once

#include <cstdint>
#include <vector>

#include "cc/base/groups.h"

namespace te_jax {

// Local group g has the rows [bounds[g], bounds[g + 1]). `groups` points to host memory.
inline std::vector<int32_t> GroupBounds(const Groups& groups) {
  const int32_t first = groups.First();
  std::vector<int32_t> bounds(groups.count + 1);
  for (int32_t index = 0; index < first; ++index) {
    bounds[0] = groups.Add(bounds[0], groups.Size(index));
  }
  for (int32_t group = 0; group < groups.count; ++group) {
    bounds[group + 1] = groups.Add(bounds[group], groups.Size(first + group));
  }
  return bounds;
}

}  // namespace te_jax
