// Compiled once for each instruction set, with TE_JAX_ISA naming it. BUILD renames Eigen's
// namespace to match, or the linker would keep one set's copy of each template for all.
#include "cc/cpu/gemm/block_product.h"

#include <Eigen/Core>
#include <type_traits>

namespace te_jax::cpu::TE_JAX_ISA {
namespace {

// Up to here, packing `rhs` for Eigen's GEMM costs more than it saves.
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

// The two products for few rows read `rhs` once, in order, and widen it in registers.
// Blocks come by value, so that the compiler knows that no store changes their fields.
template <typename In, typename Sum>
[[gnu::flatten]] void AddFewRows(const ConstBlock<Sum> lhs, const ConstBlock<In> rhs,
                                 Block<Sum> sum) {
  constexpr int kDepth = 4, kWidth = 2 * EIGEN_MAX_ALIGN_BYTES / sizeof(Sum);
  using Piece = Eigen::Matrix<Sum, 1, kWidth>;
  const int64_t depth = rhs.rows() / kDepth * kDepth, width = rhs.cols() / kWidth * kWidth;
  for (int64_t k = 0; k < depth; k += kDepth) {
    for (int64_t n = 0; n < width; n += kWidth) {
      const auto load = [&](int i) -> Piece {
        __builtin_prefetch(rhs.data() + (k + kDepth + i) * rhs.outerStride() + n);
        return rhs.template block<1, kWidth>(k + i, n).template cast<Sum>();
      };
      const Piece w0 = load(0), w1 = load(1), w2 = load(2), w3 = load(3);
      for (int64_t m = 0; m < lhs.rows(); ++m) {
        auto piece = sum.template block<1, kWidth>(m, n);
        piece =
            piece + lhs(m, k) * w0 + lhs(m, k + 1) * w1 + lhs(m, k + 2) * w2 + lhs(m, k + 3) * w3;
      }
    }
  }
  // What whole pieces leave: the last columns, and the last of the depth.
  for (int64_t k = width == rhs.cols() ? depth : 0; k < rhs.rows(); ++k) {
    const int64_t left = rhs.cols() - (k < depth ? width : 0);
    for (int64_t m = 0; m < lhs.rows(); ++m) {
      sum.row(m).tail(left) += lhs(m, k) * rhs.row(k).tail(left).template cast<Sum>();
    }
  }
}

template <typename In, typename Sum>
void AddFewRowsTransposed(const ConstBlock<Sum> lhs, const ConstBlock<In> rhs, Block<Sum> sum) {
  for (int64_t n = 0; n < rhs.rows(); ++n) {
    for (int64_t m = 0; m < lhs.rows(); ++m) {
      sum(m, n) += lhs.row(m).dot(rhs.row(n).template cast<Sum>());
    }
  }
}

template <typename In, typename Out>
void Accumulate(const BlockProduct& p, Block<SumOf<In>> sum) {
  using Sum = SumOf<In>;
  if (p.addend.data) {
    sum = View<Out>(p.addend, p.rows, p.columns).template cast<Sum>();
  } else {
    sum.setZero();
  }
  if (p.rows > kFewRows || p.transpose == Transpose::kLhs) return AddProduct<In>(p, sum);

  const Matrix<Sum> widened = View<In>(p.lhs, p.rows, p.depth).template cast<Sum>();
  const auto lhs = View<Sum>({widened.data(), p.depth}, p.rows, p.depth);
  if (p.transpose == Transpose::kRhs) {
    AddFewRowsTransposed(lhs, View<In>(p.rhs, p.columns, p.depth), sum);
  } else {
    AddFewRows(lhs, View<In>(p.rhs, p.depth, p.columns), sum);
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
