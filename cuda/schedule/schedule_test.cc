#include "cuda/schedule/schedule.h"

#include <algorithm>
#include <random>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace te_jax {
namespace {

using ::testing::Each;

TEST(WalkInBands, VisitsEveryTileOnce) {
  for (int rows = 1; rows <= 40; ++rows) {
    for (int columns : {1, 2, 7}) {
      for (int band : {1, 3, 8}) {
        std::vector<int> visits(rows * columns);
        for (int index = 0; index < rows * columns; ++index) {
          const TilePosition at = WalkInBands(index, rows, columns, band);
          ASSERT_LT(at.column, columns);
          ++visits.at(at.row * columns + at.column);
        }
        EXPECT_THAT(visits, Each(1)) << rows << " x " << columns << " in bands of " << band;
      }
    }
  }
}

TEST(ProductSchedule, SharesCoverAGroupOnceAndWasteLessThanAStep) {
  struct Layout {
    Divided divided;
    int row_step, height_step;
  };
  for (const Layout layout : {Layout{Divided::kColumns, 16, 16}, Layout{Divided::kRows, 16, 8},
                              Layout{Divided::kRows, 128, 64}}) {
    const ProductSchedule schedule = ProductSchedule::For(512, 1, layout.row_step);
    const int ranks = layout.divided == Divided::kRows ? 2 : 1;
    for (int size = 1; size <= 2100; ++size) {
      const Span span{0, schedule.Items(size), 3, {1000, size}};
      std::vector<int> visits(size);
      int computed = 0;
      for (int item = 0; item < span.items; ++item) {
        for (int rank = 0; rank < ranks; ++rank) {
          const Share share =
              ShareOf(schedule.TileOf(span, item), layout.divided, layout.height_step, rank);
          ASSERT_GT(share.tile.rows.size, 0) << "an empty tile would end the kernel";
          ASSERT_LE(share.rows.size, share.height);
          ASSERT_LE(share.height * ranks, kTileSize);
          computed += share.height;
          for (int row = 0; row < share.rows.size; ++row)
            ++visits.at(share.rows.begin + row - 1000);
        }
      }
      ASSERT_THAT(visits, Each(1)) << size << " rows";
      ASSERT_LT(computed - size, layout.row_step) << size << " rows";
    }
  }
}

TEST(ProductSchedule, TheLargestGroupDoesNotOverflow) {
  const ProductSchedule schedule = ProductSchedule::For(8, 2, 16);
  const Span span{0, schedule.Items(1 << 30), 0, {0, 1 << 30}};
  const Tile last = schedule.TileOf(span, span.items - 1);
  EXPECT_EQ(last.rows.begin + last.rows.size, 1 << 30);
  EXPECT_EQ(last.column, 1);
}

TEST(ProductSchedule, RowsOfNoGroupHaveNoReduction) {
  const ProductSchedule schedule = ProductSchedule::For(512, 1, 16);
  EXPECT_EQ(schedule.TileOf({1, 1, kNoGroup, {0, 9}}, 0).reduction.size, 0);
  EXPECT_EQ(schedule.TileOf({1, 1, 0, {0, 9}}, 0).reduction.size, 512);
}

TEST(WeightGradSchedule, PiecesCoverTheReductionWithDistinctPartials) {
  const WeightGradSchedule schedule{600, 2};
  constexpr int kLate = 4, kPieces = 5, kRows = 5201;
  const Span span{0, kLate * kPieces, 0, {7, kRows}, schedule.Tiles() - kLate, kPieces, 10};
  std::vector<int> next_row(kLate, 7);
  for (int item = 0; item < span.items; ++item) {
    const Tile tile = schedule.TileOf(span, item), first = schedule.TileOf(span, item % kLate);
    EXPECT_EQ(tile.partial, 10 + item);
    EXPECT_EQ(tile.rows.begin, first.rows.begin);
    EXPECT_EQ(tile.column, first.column);
    EXPECT_LE(tile.rows.begin + tile.rows.size, 600);
    EXPECT_EQ(tile.reduction.begin, next_row[item % kLate]);
    next_row[item % kLate] += tile.reduction.size;
  }
  EXPECT_THAT(next_row, Each(7 + kRows));
}

TEST(WeightGradSchedule, PiecesADominantGroupAndLeavesEvenOnesWhole) {
  const WeightGradSchedule schedule{256, 6};
  EXPECT_EQ(schedule.LateTiles(190000, 0, 196608), 6);
  EXPECT_EQ(schedule.LateTiles(1536, 0, 196608), 0);
  // Two waves of 66 end in time, and 12 tiles are left.
  EXPECT_EQ((WeightGradSchedule{2880, 12}.LateTiles(32768, 0, 32768)), 12);
}

TEST(WeightGradSchedule, PiecesFitTheirBudget) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 2000; ++trial) {
    const WeightGradSchedule schedule{int32_t(1 + random() % 4096), int32_t(1 + random() % 16)};
    std::vector<int32_t> sizes(1 + random() % 12);
    int32_t all_rows = 0;
    for (int32_t& size : sizes) all_rows += size = random() % (1 << random() % 20);
    std::sort(sizes.rbegin(), sizes.rend());
    int64_t late_rows = 0, partials = 0;
    for (size_t rank = 0; rank < sizes.size(); ++rank) {
      late_rows += int64_t{schedule.LateTiles(sizes[rank], rank, all_rows)} * sizes[rank];
    }
    for (size_t rank = 0; late_rows && rank < sizes.size(); ++rank) {
      const int32_t pieces = schedule.Pieces(sizes[rank], late_rows, 198);
      if (pieces > 1) partials += pieces * schedule.LateTiles(sizes[rank], rank, all_rows);
    }
    ASSERT_LE(partials, 198);
  }
}

TEST(Strips, AGatedTilePairsGateAndUpColumns) {
  const Strips strips = Strips::Gated(200);
  EXPECT_EQ(strips.Tiles(), 2);
  EXPECT_EQ(strips.Begin(1, 1), 192);
  EXPECT_EQ(strips.Begin(1, 3), 200 + 192);
  EXPECT_FALSE(Strips::Adjacent(320).Exists(1, 1));
}

TEST(Strips, TilesCoverEveryColumnOnceWhereTheirStripsAreLoaded) {
  for (int width = 8; width <= 800; width += 8) {
    for (const Strips strips : {Strips::Adjacent(width), Strips::Gated(width)}) {
      std::vector<int> visits(strips.columns);
      for (int tile = 0; tile < strips.Tiles(); ++tile) {
        for (int in_tile = 0; in_tile < kTileSize; ++in_tile) {
          const int column = strips.Column(tile, in_tile), strip = in_tile / kBlockSize;
          if (column == kNoColumn) continue;
          ++visits.at(column);
          ASSERT_TRUE(strips.Exists(tile, strip));
          ASSERT_EQ(column, strips.Begin(tile, strip) + in_tile % kBlockSize);
          ASSERT_EQ(column % width, strips.InHalf(tile, in_tile));
        }
      }
      ASSERT_THAT(visits, Each(1)) << width << " columns";
    }
  }
}

}  // namespace
}  // namespace te_jax
