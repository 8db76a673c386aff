#pragma once

#include <cstdint>

#include "cc/base/host_device.h"

// How the streaming kernel cuts groups of rows into tiles.
namespace te_jax {

// A tile is multiplied as if its height were a multiple of this.
inline constexpr int32_t kRowTileStep = 16;

// In a list of them, those with no rows come last.
struct alignas(16) RowTile {
  static constexpr int32_t kNoGroup = -1;

  int32_t group;  // The rows of kNoGroup are filled with zeros.
  int32_t first_row;
  int32_t rows;
  int32_t done;  // How many parts of these rows' activations have been written.
};

// Tile `index` of the `count` of nearly equal height that cover a group's rows.
TE_HOST_DEVICE RowTile CutRows(int32_t group, int32_t first_row, int32_t rows, int32_t index,
                               int32_t count) {
  const int32_t steps = CeilDiv(rows, kRowTileStep), least = steps / count, taller = steps % count;
  const int32_t begin = (index * least + Min(index, taller)) * kRowTileStep;
  const int32_t height = (least + (index < taller)) * kRowTileStep;
  return {group, first_row + begin, Min(height, rows - begin), 0};
}

// The most tiles of up to `tile_rows` that `rows` can need, however they divide into `groups`.
constexpr int64_t MostRowTiles(int64_t groups, int64_t rows, int64_t tile_rows) {
  const int64_t occupied = Min(groups, rows);
  return occupied + (rows - occupied) / tile_rows;
}

// Enough for tiles of any height, with the rows before the first group and after the last.
constexpr int64_t RowTileRoom(int64_t groups, int64_t rows) {
  return groups + 2 + rows / kRowTileStep;
}

// A list of tiles of up to `rows` rows.
struct RowTiles {
  RowTile* list;
  int32_t capacity;
  int32_t rows;
};

}  // namespace te_jax
