#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

#include "cc/base/serving/four_bit.h"
#include "cc/base/serving/row_tiles.h"

namespace te_jax {
namespace {

double FromBf16(uint32_t pair, int half) {
  const uint32_t bits = pair >> 16 * half << 16;
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

TEST(FourBit, EveryCodeWidensWhateverItsNeighboursAre) {
  constexpr double kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  std::mt19937 random(0);
  for (int trial = 0; trial < 1000; ++trial) {
    const uint32_t word = random();
    for (int j = 0; j < 4; ++j) {
      for (int half = 0; half < 2; ++half) {
        const int code = word >> (16 * half + 4 * j) & 15;
        EXPECT_EQ(std::ldexp(FromBf16(four_bit::TinyE2m1Pair(word, j), half), 126),
                  code < 8 ? kE2m1[code] : -kE2m1[code - 8]);
        EXPECT_EQ(FromBf16(four_bit::BiasedInt4Pair(word, j), half), 128 + code);
      }
    }
  }
}

TEST(RowTiles, CoverAGroupInOrder) {
  for (const int32_t tallest : {16, 48, 128}) {
    for (int32_t rows = 1; rows < 1000; ++rows) {
      const int32_t count = CeilDiv(rows, tallest);
      int32_t next = 5;
      for (int32_t index = 0; index < count; ++index) {
        const RowTile tile = CutRows(3, 5, rows, index, count);
        ASSERT_EQ(tile.first_row, next);
        ASSERT_GT(tile.rows, 0);
        ASSERT_LE(tile.rows, tallest);
        next += tile.rows;
      }
      ASSERT_EQ(next, 5 + rows);
    }
  }
}

TEST(RowTiles, FitTheirListHoweverTheRowsDivide) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 10000; ++trial) {
    const int64_t groups = 1 + random() % 6, tallest = 16 * (1 + random() % 8);
    int64_t rows = 0, tiles = 0;
    for (int group = 0; group < groups + 2; ++group) {
      const int64_t size = random() % 3 * tallest + random() % 2;
      rows += size;
      tiles += CeilDiv(size, tallest);
    }
    ASSERT_LE(tiles, MostRowTiles(groups + 2, rows, tallest));
    ASSERT_LE(MostRowTiles(groups + 2, rows, tallest), RowTileRoom(groups, rows));
  }
}

}  // namespace
}  // namespace te_jax
