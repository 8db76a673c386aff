#pragma once

#include <cstdint>

#include "cc/base/groups.h"
#include "cc/base/host_device.h"

// Which tile of the result each block computes.
namespace te_jax::portable {

inline constexpr int kTileSize = 128;

// The rows divide into segments: those before the first local group, each local group, and the
// rest. Both tables have an entry for each segment and a last one with the total.
struct Segments {
  int32_t* first_row;
  int32_t* first_row_tile;
  int32_t count;

  // The tables live in the scratch buffer, whose size cc/base/scratch.h gives.
  static Segments In(void* scratch, const Groups& groups) {
    const int32_t count = groups.count + 2;
    int32_t* words = static_cast<int32_t*>(scratch);
    return {words, words + count + 1, count};
  }

  static constexpr int32_t OfGroup(int32_t group) { return group + 1; }
  static constexpr int32_t GroupOf(int32_t segment) { return segment - 1; }

  TE_HOST_DEVICE bool IsGroup(int32_t segment) const { return segment > 0 && segment < count - 1; }
  TE_HOST_DEVICE int32_t Rows(int32_t segment) const {
    return first_row[segment + 1] - first_row[segment];
  }

  // The segment that holds a tile of rows, or `count` if there are not that many.
  TE_HOST_DEVICE int32_t Find(int32_t row_tile) const {
    int32_t low = 0, high = count;
    while (low < high) {
      const int32_t middle = (low + high + 1) / 2;
      if (first_row_tile[middle] <= row_tile) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// The most tiles of rows that any sizes give: each segment that has rows may end in a partial one.
constexpr int64_t MaxRowTiles(int64_t rows, int64_t segments) {
  const int64_t partial = Min(rows, segments);
  return partial + (rows - partial) / kTileSize;
}

struct TileIndex {
  int32_t row;
  int32_t column;
};

// Walks a matrix in bands, so that the blocks that run together cover a square and share their
// operands through L2.
TE_HOST_DEVICE TileIndex TileAt(int32_t index, int32_t row_tiles, int32_t column_tiles) {
  constexpr int32_t kBandHeight = 16;
  const int32_t top = index / column_tiles / kBandHeight * kBandHeight;
  const int32_t height = Min(kBandHeight, row_tiles - top);
  const int32_t within = index - top * column_tiles;
  return {top + within % height, within / height};
}

}  // namespace te_jax::portable
