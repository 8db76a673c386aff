#pragma once

#include <cstdint>

#include "cc/base/host_device.h"

// How a product is cut into tiles, and in what order. A small kernel turns the group sizes into
// spans of numbered work items; clusters then draw item numbers from one counter.
namespace te_jax {

// A cluster of two blocks computes up to kTileSize x kTileSize of the result at a time.
inline constexpr int32_t kTileSize = 256;

// The reduction advances by this much for each pipeline stage.
inline constexpr int32_t kBlockSize = 64;

inline constexpr int32_t kNoGroup = -1;
inline constexpr int32_t kNoPartial = -1;
inline constexpr int32_t kNoColumn = -1;

struct Range {
  int32_t begin;
  int32_t size;
};

// Consecutive work items that belong to one group.
struct alignas(16) Span {
  int32_t end_item;
  int32_t items;  // 0 in the span that ends the table.
  int32_t group;
  Range rows;
  // Weight gradients only: the span has items / pieces of the group's tiles, from `first_tile` on.
  // With several pieces, each item sums a part of the rows into a partial tile of its own.
  int32_t first_tile = 0;
  int32_t pieces = 1;
  int32_t first_partial = 0;
};

struct alignas(16) Tile {
  int32_t group;
  Range rows;       // Of the result. Empty once no work is left.
  int32_t column;   // Counted in tiles.
  Range reduction;  // Empty if the tile is all zeros.
  int32_t partial = kNoPartial;
};

// Part `index` of `parts` nearly equal ones, each but the last a multiple of `step`.
TE_HOST_DEVICE Range EvenPart(Range whole, int32_t step, int32_t parts, int32_t index) {
  const int32_t steps = CeilDiv(whole.size, step);
  const int32_t each = steps / parts, longer = steps % parts;
  const int32_t skipped = step * (index * each + Min(index, longer));
  return {whole.begin + skipped, Min(step * (each + (index < longer)), whole.size - skipped)};
}

struct TilePosition {
  int32_t row;
  int32_t column;
};

// Walks a grid in bands of about `band` rows, column by column, so that tiles that run together
// share their operands in L2.
TE_HOST_DEVICE TilePosition WalkInBands(int32_t index, int32_t rows, int32_t columns,
                                        int32_t band) {
  const int32_t height = CeilDiv(rows, Max(1, (rows + band / 2) / band));
  const int32_t top = index / (height * columns) * height;
  const int32_t within = index - top * columns;
  const int32_t own_height = Min(height, rows - top);
  return {top + within % own_height, within / own_height};
}

// Ragged rows times each group's matrix. A group is cut into tiles of nearly equal height: none
// is so thin that loading its matrix takes longer than multiplying by it.
struct ProductSchedule {
  static constexpr bool kRaggedReduction = false;

  int32_t depth;
  int32_t column_tiles;
  int32_t row_step;  // The math computes a multiple of this many rows.
  int32_t band;

  // Tiles of different heights drift apart, so a band's rows should stay in L2 for their whole
  // depth: 16 MiB of them. Fewer than three tiles would load the matrix too often.
  static ProductSchedule For(int32_t depth, int32_t column_tiles, int32_t row_step) {
    return {depth, column_tiles, row_step, Max(3, Min(8, (1 << 15) / depth))};
  }

  TE_HOST_DEVICE int32_t Items(int32_t rows) const {
    return CeilDiv(rows, kTileSize) * column_tiles;
  }

  TE_HOST_DEVICE Tile TileOf(const Span& span, int32_t index) const {
    const int32_t row_tiles = CeilDiv(span.rows.size, kTileSize);
    const TilePosition at = WalkInBands(index, row_tiles, column_tiles, band);
    return {span.group, EvenPart(span.rows, row_step, row_tiles, at.row), at.column,
            Range{0, span.group == kNoGroup ? 0 : depth}};
  }
};

// One result matrix a group, reduced over its rows. The longest groups go first.
struct WeightGradSchedule {
  static constexpr bool kRaggedReduction = true;
  // Pieces are chosen for an H100 whatever the GPU and the margin, so that the bits never vary.
  static constexpr int32_t kClusters = 66;
  // A shorter piece would cost more to store and add than to compute.
  static constexpr int32_t kMinPieceRows = 1024;

  static constexpr int32_t kBand = 8;

  int32_t result_rows;
  int32_t column_tiles;

  TE_HOST_DEVICE int32_t RowTiles() const { return CeilDiv(result_rows, kTileSize); }
  TE_HOST_DEVICE int32_t Tiles() const { return RowTiles() * column_tiles; }

  // How many tiles of the `rank`-th longest group would, whole, end after an even share of the
  // work does. Those are summed in pieces.
  TE_HOST_DEVICE int32_t LateTiles(int32_t rows, int32_t rank, int32_t all_rows) const {
    const int64_t even_share = int64_t{all_rows} * Tiles() / kClusters;
    if (rows < 2 * kMinPieceRows || 4 * int64_t{rows} <= even_share) return 0;
    const int64_t waves_in_time = (even_share + even_share / 16) / rows;
    const int64_t in_time = waves_in_time * kClusters - int64_t{rank} * Tiles();
    return Tiles() - Max<int64_t>(0, Min<int64_t>(in_time, Tiles()));
  }

  // Shares `partials` out in proportion to length. `late_rows` sums the rows of every late tile.
  TE_HOST_DEVICE static int32_t Pieces(int32_t rows, int64_t late_rows, int32_t partials) {
    return Max<int64_t>(1,
                        Min<int64_t>(int64_t{partials} * rows / late_rows, rows / kMinPieceRows));
  }

  TE_HOST_DEVICE Tile TileOf(const Span& span, int32_t index) const {
    const int32_t tiles = span.items / span.pieces;
    const TilePosition at =
        WalkInBands(span.first_tile + index % tiles, RowTiles(), column_tiles, kBand);
    const int32_t top = at.row * kTileSize;
    return {span.group, Range{top, Min(kTileSize, result_rows - top)}, at.column,
            EvenPart(span.rows, kBlockSize, span.pieces, index / tiles),
            span.pieces > 1 ? span.first_partial + index : kNoPartial};
  }
};

// What the two blocks of a cluster divide between them. They share the other operand by multicast.
enum class Divided { kColumns, kRows };

// One block's part of a tile.
struct Share {
  Tile tile;
  Range rows;      // Of the result; with Divided::kRows it may be empty.
  int32_t height;  // The rows that wgmma computes.
  int32_t rank;    // The block's, in its cluster.

  TE_HOST_DEVICE int32_t Blocks() const { return CeilDiv(tile.reduction.size, kBlockSize); }
  // A ragged reduction starts with its short block, which is padded with zeros in front.
  TE_HOST_DEVICE int32_t LeadingZeros() const {
    return Blocks() * kBlockSize - tile.reduction.size;
  }
};

// The height is a multiple of `step`.
TE_HOST_DEVICE Share ShareOf(const Tile& tile, Divided divided, int32_t step, int32_t rank) {
  if (divided == Divided::kColumns) return {tile, tile.rows, RoundUp(tile.rows.size, step), rank};
  const int32_t height = RoundUp(CeilDiv(tile.rows.size, 2), step), skipped = rank * height;
  const int32_t rows = Max(0, Min(height, tile.rows.size - skipped));
  return {tile, Range{tile.rows.begin + skipped, rows}, height, rank};
}

// Where a tile's four strips of 64 columns lie. They are adjacent, except that a gated product
// takes two from the gate half and the matching two from the up half.
struct Strips {
  int32_t columns;
  int32_t tile_stride;
  int32_t half_stride;

  static Strips Adjacent(int32_t columns) { return {columns, kTileSize, kTileSize / 2}; }
  static Strips Gated(int32_t half) { return {2 * half, kTileSize / 2, half}; }

  TE_HOST_DEVICE bool IsGated() const { return tile_stride < kTileSize; }
  TE_HOST_DEVICE int32_t Width() const { return IsGated() ? half_stride : columns; }
  int32_t Tiles() const { return CeilDiv(Width(), tile_stride); }

  TE_HOST_DEVICE int32_t Begin(int32_t tile_column, int32_t strip) const {
    return tile_column * tile_stride + strip / 2 * half_stride + strip % 2 * kBlockSize;
  }
  TE_HOST_DEVICE bool Exists(int32_t tile_column, int32_t strip) const {
    return Begin(tile_column, strip) < columns;
  }

  // Where column `in_tile` of a tile lies in its own half, or among all columns if none is gated.
  // From Width() on, it lies outside.
  TE_HOST_DEVICE int32_t InHalf(int32_t tile_column, int32_t in_tile) const {
    return tile_column * tile_stride + (in_tile & (tile_stride - 1));
  }
  // Where that column lies among all columns, or kNoColumn.
  TE_HOST_DEVICE int32_t Column(int32_t tile_column, int32_t in_tile) const {
    const int32_t in_half = InHalf(tile_column, in_tile);
    return in_half >= Width() ? kNoColumn : in_half + (in_tile >= tile_stride ? half_stride : 0);
  }
};

}  // namespace te_jax
