#include "cuda/gemm/portable/schedule.h"

#include <random>
#include <set>
#include <utility>
#include <vector>

#include "cc/base/scratch.h"
#include "gtest/gtest.h"

namespace te_jax::portable {
namespace {

TEST(ScheduleTest, TileAtVisitsEveryTileOnce) {
  for (int32_t rows : {1, 15, 16, 17, 40}) {
    for (int32_t columns : {1, 3, 33}) {
      std::set<std::pair<int32_t, int32_t>> seen;
      for (int32_t index = 0; index < rows * columns; ++index) {
        const TileIndex tile = TileAt(index, rows, columns);
        ASSERT_LT(tile.row, rows);
        ASSERT_LT(tile.column, columns);
        ASSERT_TRUE(seen.emplace(tile.row, tile.column).second);
      }
    }
  }
}

TEST(ScheduleTest, FindSkipsEmptySegmentsAndRefusesSpareTiles) {
  std::vector<int32_t> first_row_tile = {0, 0, 2, 2, 2, 3, 3};
  const Segments segments = {nullptr, first_row_tile.data(), 6};
  EXPECT_EQ(segments.Find(0), 1);
  EXPECT_EQ(segments.Find(1), 1);
  EXPECT_EQ(segments.Find(2), 4);
  EXPECT_EQ(segments.Find(3), segments.count);
  EXPECT_EQ(segments.Find(100), segments.count);
}

TEST(ScheduleTest, TheGridCoversAnySizes) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 1000; ++trial) {
    const int segments = 1 + random() % 8;
    int64_t rows = 0, tiles = 0;
    for (int i = 0; i < segments; ++i) {
      const int64_t size = random() % 3 * kTileSize + random() % 3;
      rows += size;
      tiles += CeilDiv<int64_t>(size, kTileSize);
    }
    ASSERT_LE(tiles, MaxRowTiles(rows, segments));
  }
}

TEST(ScheduleTest, TheTablesFitInTheScratch) {
  for (int32_t count : {0, 1, 7, 256, kMaxGroups}) {
    std::vector<int32_t> scratch(GroupedGemmScratchBytes(count) / sizeof(int32_t));
    const Segments segments = Segments::In(scratch.data(), {nullptr, nullptr, count, count, 0});
    EXPECT_LT(segments.first_row + segments.count, segments.first_row_tile);
    EXPECT_LT(segments.first_row_tile + segments.count, scratch.data() + scratch.size());
  }
}

}  // namespace
}  // namespace te_jax::portable
