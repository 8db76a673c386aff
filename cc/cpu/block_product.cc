// Compiled once for each instruction set, with TE_JAX_ISA naming it. BUILD renames Eigen's
// namespace to match, or the linker would keep one set's copy of each template for all.
#include "cc/cpu/block_product.h"

#include <Eigen/Core>
#include <type_traits>

namespace te_jax::cpu::TE_JAX_ISA {
namespace {

// Up to here, packing the weights for Eigen's GEMM costs more than it saves.
constexpr int64_t kFewRows = 8;

// How much of the depth is widened and multiplied at a time.
constexpr int64_t kDepthStep = 256;

template <typename T>
using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
template <typename T>
using Block = Eigen::Map<Matrix<T>, Eigen::Unaligned, Eigen::OuterStride<>>;
template <typename T>
using ConstBlock = Eigen::Map<const Matrix<T>, Eigen::Unaligned, Eigen::OuterStride<>>;
template <typename T>
using ConstRef = Eigen::Ref<const Matrix<T>>;

template <typename T>
using SumOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
ConstBlock<T> View(MatrixView matrix, int64_t rows, int64_t columns) {
  return {static_cast<const T*>(matrix.data), rows, columns, Eigen::OuterStride<>(matrix.stride)};
}

// `block` in the type of the sums. It is copied, into `storage`, only if it is narrower.
template <typename Expression, typename Sum>
ConstRef<Sum> Widen(const Expression& block, Matrix<Sum>& storage) {
  if constexpr (std::is_same_v<typename Expression::Scalar, Sum>) {
    return block;
  } else {
    return storage = block.template cast<Sum>();
  }
}

template <typename In, typename Sum>
void AddProduct(const BlockProduct& p, Block<Sum>& sum) {
  Matrix<Sum> lhs_storage, rhs_storage;
  for (int64_t k = 0; k < p.depth; k += kDepthStep) {
    const int64_t step = Min(kDepthStep, p.depth - k);
    const auto across = [&](MatrixView matrix, int64_t rows, Matrix<Sum>& storage) {
      return Widen(View<In>(matrix, rows, p.depth).middleCols(k, step), storage);
    };
    const auto down = [&](MatrixView matrix, int64_t columns, Matrix<Sum>& storage) {
      return Widen(View<In>(matrix, p.depth, columns).middleRows(k, step), storage);
    };
    switch (p.transpose) {
      case Transpose::kNeither:
        sum.noalias() += across(p.lhs, p.rows, lhs_storage) * down(p.rhs, p.columns, rhs_storage);
        break;
      case Transpose::kLhs:
        sum.noalias() +=
            down(p.lhs, p.rows, lhs_storage).transpose() * down(p.rhs, p.columns, rhs_storage);
        break;
      case Transpose::kRhs:
        sum.noalias() +=
            across(p.lhs, p.rows, lhs_storage) * across(p.rhs, p.columns, rhs_storage).transpose();
        break;
    }
  }
}

// Streams the weights from memory once, in order, and widens them in registers.
template <typename In, typename Sum>
void AddProductOfFewRows(const BlockProduct& p, Block<Sum>& sum) {
  const Matrix<Sum> lhs = View<In>(p.lhs, p.rows, p.depth).template cast<Sum>();
  const bool transposed = p.transpose == Transpose::kRhs;
  const auto rhs =
      transposed ? View<In>(p.rhs, p.columns, p.depth) : View<In>(p.rhs, p.depth, p.columns);
  const auto weights = [&](int64_t row) { return rhs.row(row).template cast<Sum>(); };
  if (transposed) {
    for (int64_t n = 0; n < p.columns; ++n) {
      for (int64_t m = 0; m < p.rows; ++m) sum(m, n) += lhs.row(m).dot(weights(n));
    }
    return;
  }
  int64_t k = 0;
  for (; k + 4 <= p.depth; k += 4) {
    for (int64_t m = 0; m < p.rows; ++m) {
      sum.row(m) += lhs(m, k) * weights(k) + lhs(m, k + 1) * weights(k + 1) +
                    lhs(m, k + 2) * weights(k + 2) + lhs(m, k + 3) * weights(k + 3);
    }
  }
  for (; k < p.depth; ++k) {
    for (int64_t m = 0; m < p.rows; ++m) sum.row(m) += lhs(m, k) * weights(k);
  }
}

template <typename In, typename Out>
void Accumulate(const BlockProduct& p, Block<SumOf<In>> sum) {
  if (p.addend.data) {
    sum = View<Out>(p.addend, p.rows, p.columns).template cast<SumOf<In>>();
  } else {
    sum.setZero();
  }
  if (p.rows <= kFewRows && p.transpose != Transpose::kLhs) {
    AddProductOfFewRows<In>(p, sum);
  } else {
    AddProduct<In>(p, sum);
  }
}

template <typename T>
Block<T> Output(const BlockProduct& p) {
  return {static_cast<T*>(p.out), p.rows, p.columns, Eigen::OuterStride<>(p.out_stride)};
}

template <typename In>
void MultiplyNarrow(const BlockProduct& p) {
  if (p.out_type == DType::kF32) return Accumulate<In, float>(p, Output<float>(p));
  Matrix<float> sum(p.rows, p.columns);
  Accumulate<In, In>(p, {sum.data(), p.rows, p.columns, Eigen::OuterStride<>(p.columns)});
  Output<In>(p) = sum.cast<In>();
}

}  // namespace

void Multiply(const BlockProduct& p) {
  switch (p.in_type) {
    case DType::kF16:
      return MultiplyNarrow<Eigen::half>(p);
    case DType::kBF16:
      return MultiplyNarrow<Eigen::bfloat16>(p);
    case DType::kF32:
      return Accumulate<float, float>(p, Output<float>(p));
    case DType::kF64:
      return Accumulate<double, double>(p, Output<double>(p));
  }
}

}  // namespace te_jax::cpu::TE_JAX_ISA
