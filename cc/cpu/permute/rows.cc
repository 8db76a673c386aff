#include <Eigen/Core>
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cc/cpu/permute/permute.h"

namespace te_jax::permute {
namespace {

// A task reads about this many elements, which outweighs handing it to a thread.
constexpr int64_t kElementsPerTask = 1 << 16;
// Sums are kept on the stack for this many columns at a time.
constexpr int kColumns = 1024;

template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
using Array = Eigen::Array<T, Eigen::Dynamic, 1>;

template <typename T>
auto Widened(const void* array, int64_t first, int64_t size) {
  const Eigen::Map<const Array<T>> values(static_cast<const T*>(array) + first, size);
  // `cast` to the same type would return a reference to `values`.
  if constexpr (std::is_same_v<T, Wide<T>>) {
    return values;
  } else {
    return values.template cast<float>();
  }
}

template <typename T, typename Problem>
void SumRow(const Problem& problem, int32_t output) {
  const auto* weights = static_cast<const Wide<T>*>(problem.weights);
  for (int64_t column = 0; column < problem.width; column += kColumns) {
    const int64_t size = std::min<int64_t>(kColumns, problem.width - column);
    const int64_t first = output * problem.width + column;
    Eigen::Array<Wide<T>, Eigen::Dynamic, 1, 0, kColumns> sums(size);
    bool empty = !problem.initial;
    if (problem.initial) sums = Widened<T>(problem.initial, first, size);
    for (int32_t j = 0; j < problem.Terms(); ++j) {
      const RowTerm term = problem.Term(output, j);
      if (term.row < 0) continue;
      const auto values = Widened<T>(problem.in, term.row * problem.width + column, size);
      const Wide<T> weight = weights ? weights[term.slot] : 1;
      empty ? sums = weight* values : sums += weight * values;
      empty = false;
    }
    if (empty) sums.setZero();
    Eigen::Map<Array<T>>(static_cast<T*>(problem.out) + first, size) = sums.template cast<T>();
  }
}

template <typename T>
void Dot(const SlotDots& dots, int32_t slot) {
  const int64_t row = dots.slot_rows[slot], token = slot / dots.top_k, width = dots.width;
  Wide<T>& out = static_cast<Wide<T>*>(dots.out)[slot];
  out = 0;
  if (row < 0 || row >= dots.rows) return;
  out = (Widened<T>(dots.sorted, row * width, width) * Widened<T>(dots.x, token * width, width))
            .sum();
}

// Runs `function(element, i)` for i in [0, count), where each i reads `cost` elements of `type`.
template <typename Function>
cpu::Tasks Batches(DType type, int64_t count, int64_t cost, Function function) {
  const int64_t size = CeilDiv(kElementsPerTask, std::max<int64_t>(cost, 1));
  const auto tasks = [&](auto element) -> cpu::Tasks {
    return {CeilDiv(count, size), [=](int64_t task) {
              const int64_t end = std::min((task + 1) * size, count);
              for (int64_t i = task * size; i < end; ++i) function(element, i);
            }};
  };
  if (type == DType::kF16) return tasks(Eigen::half{});
  if (type == DType::kBF16) return tasks(Eigen::bfloat16{});
  return type == DType::kF32 ? tasks(float{}) : tasks(double{});
}

template <typename Problem>
cpu::Tasks SumTasks(const Problem& problem) {
  return Batches(problem.type, problem.Outputs(), problem.Terms() * problem.width,
                 [problem](auto element, int32_t i) { SumRow<decltype(element)>(problem, i); });
}

}  // namespace

cpu::Tasks TasksFor(const GatherRows& gather) { return SumTasks(gather); }

cpu::Tasks TasksFor(const SumSlots& sum) { return SumTasks(sum); }

cpu::Tasks TasksFor(const SlotDots& dots) {
  return Batches(dots.type, dots.tokens * dots.top_k, dots.width,
                 [dots](auto element, int32_t slot) { Dot<decltype(element)>(dots, slot); });
}

}  // namespace te_jax::permute
