// The Python tests reach only the fastest instruction set; these run every one the machine has.
#include "cc/cpu/gemm/block_product.h"

#include <Eigen/Core>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "cc/cpu/gemm/instruction_sets.h"
#include "gtest/gtest.h"

namespace te_jax::cpu {
namespace {

// Small integers, whose sums are exact in any order, with a column of NaN that must stay unread.
template <typename T>
struct PaddedMatrix {
  PaddedMatrix(int64_t rows, int64_t columns, std::mt19937& random)
      : stride(columns + 1), values(rows * stride, T(std::numeric_limits<float>::quiet_NaN())) {
    for (int64_t i = 0; i < rows * columns; ++i) {
      values[i / columns * stride + i % columns] = T(static_cast<float>(random() % 17) - 8);
    }
  }

  double operator()(int64_t row, int64_t column) const {
    return static_cast<double>(values[row * stride + column]);
  }
  MatrixView view() const { return {values.data(), stride}; }

  int64_t stride;
  std::vector<T> values;
};

enum class Addend { kNone, kBias, kInPlace };

template <typename In, typename Out>
void CheckProduct(const InstructionSet& set, BlockProduct p, Addend addend, std::mt19937& random) {
  const bool flip_lhs = p.transpose == Transpose::kLhs, flip_rhs = p.transpose == Transpose::kRhs;
  const PaddedMatrix<In> lhs(flip_lhs ? p.depth : p.rows, flip_lhs ? p.rows : p.depth, random);
  const PaddedMatrix<In> rhs(flip_rhs ? p.columns : p.depth, flip_rhs ? p.depth : p.columns,
                             random);
  const PaddedMatrix<Out> before(p.rows, p.columns, random);
  PaddedMatrix<Out> out = before;
  p.lhs = lhs.view();
  p.rhs = rhs.view();
  p.out = out.values.data();
  p.out_stride = out.stride;
  if (addend == Addend::kBias) p.addend = {before.values.data(), 0};
  if (addend == Addend::kInPlace) p.addend = out.view();
  set.multiply(p);

  for (int64_t m = 0; m < p.rows; ++m) {
    for (int64_t n = 0; n < p.columns; ++n) {
      double sum = addend == Addend::kNone ? 0 : before(addend == Addend::kBias ? 0 : m, n);
      for (int64_t k = 0; k < p.depth; ++k) {
        sum += (flip_lhs ? lhs(k, m) : lhs(m, k)) * (flip_rhs ? rhs(n, k) : rhs(k, n));
      }
      ASSERT_EQ(out(m, n), static_cast<double>(Out(static_cast<float>(sum)))) << m << ", " << n;
    }
    ASSERT_TRUE(std::isnan(out(m, p.columns))) << "wrote past row " << m;
  }
}

template <typename In, typename Out>
void CheckTypes(DType in_type, DType out_type) {
  constexpr int64_t kExtents[] = {1, 2, 7, 8, 9, 16, 33, 70};
  constexpr int64_t kDepths[] = {0, 1, 3, 4, 37, 256, 300};
  for (const InstructionSet& set : SupportedInstructionSets()) {
    std::mt19937 random(0);
    for (int trial = 0; trial < 300; ++trial) {
      SCOPED_TRACE(testing::Message() << set.name << ", trial " << trial);
      BlockProduct product{};
      product.rows = kExtents[random() % std::size(kExtents)];
      product.columns = kExtents[random() % std::size(kExtents)];
      product.depth = kDepths[random() % std::size(kDepths)];
      product.in_type = in_type;
      product.out_type = out_type;
      product.transpose = static_cast<Transpose>(trial % 3);
      const auto addend = static_cast<Addend>(trial / 3 % 3);
      ASSERT_NO_FATAL_FAILURE((CheckProduct<In, Out>(set, product, addend, random)));
    }
  }
}

TEST(BlockProductTest, F16) { CheckTypes<Eigen::half, Eigen::half>(DType::kF16, DType::kF16); }
TEST(BlockProductTest, F16ToF32) { CheckTypes<Eigen::half, float>(DType::kF16, DType::kF32); }
TEST(BlockProductTest, BF16) {
  CheckTypes<Eigen::bfloat16, Eigen::bfloat16>(DType::kBF16, DType::kBF16);
}
TEST(BlockProductTest, BF16ToF32) { CheckTypes<Eigen::bfloat16, float>(DType::kBF16, DType::kF32); }
TEST(BlockProductTest, F32) { CheckTypes<float, float>(DType::kF32, DType::kF32); }
TEST(BlockProductTest, F64) { CheckTypes<double, double>(DType::kF64, DType::kF64); }

}  // namespace
}  // namespace te_jax::cpu
