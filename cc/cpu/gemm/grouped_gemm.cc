#include "cc/cpu/gemm/grouped_gemm.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "cc/base/elements.h"
#include "cc/base/group_bounds.h"
#include "cc/cpu/gemm/block_product.h"
#include "cc/cpu/gemm/instruction_sets.h"

namespace te_jax::cpu {
namespace {

// A task's block of the result: large enough to repay packing its operands, and within L2.
constexpr int64_t kBlockRows = 256;
constexpr int64_t kBlockColumns = 512;

constexpr int32_t kNoGroup = -1;

struct Range {
  int64_t begin;
  int64_t size;
};

struct GroupRows {
  int32_t group;
  Range rows;
};

// Cuts [0, extent) into the fewest ranges of at most `limit`, of about equal size in whole vectors.
class EvenRanges {
 public:
  EvenRanges(int64_t extent, int64_t limit)
      : extent_(extent),
        count_(CeilDiv(extent, limit)),
        step_(count_ ? RoundUp<int64_t>(CeilDiv(extent, count_), 16) : 0) {}

  int64_t count() const { return count_; }
  Range operator[](int64_t i) const { return {i * step_, Min(step_, extent_ - i * step_)}; }

 private:
  int64_t extent_;
  int64_t count_;
  int64_t step_;
};

// So that the threads finish together.
void SortLongestFirst(std::vector<GroupRows>& work) {
  std::stable_sort(work.begin(), work.end(), [](const GroupRows& a, const GroupRows& b) {
    return a.rows.size > b.rows.size;
  });
}

// Blocks that cover every row, each within one group or outside all.
std::vector<GroupRows> RowBlocks(const Groups& groups) {
  std::vector<GroupRows> blocks;
  const auto add = [&](int32_t group, int64_t begin, int64_t end) {
    const EvenRanges ranges(end - begin, kBlockRows);
    for (int64_t i = 0; i < ranges.count(); ++i) {
      blocks.push_back({group, {begin + ranges[i].begin, ranges[i].size}});
    }
  };
  const std::vector<int32_t> bounds = GroupBounds(groups);
  add(kNoGroup, 0, bounds.front());
  for (int32_t group = 0; group < groups.count; ++group)
    add(group, bounds[group], bounds[group + 1]);
  add(kNoGroup, bounds.back(), groups.rows);
  SortLongestFirst(blocks);
  return blocks;
}

// malloc maps a result this large afresh for every call, and with many small groups its page faults
// then cost more than the arithmetic. NumPy gives the same hint, which the kernel may ignore.
void AskForHugePages(void* result, int64_t bytes) {
  constexpr int64_t kAlwaysFresh = 32 << 20;
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < kAlwaysFresh) return;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(result), first = RoundUp(begin, kHugePage);
  madvise(reinterpret_cast<void*>(first), (begin + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

void Multiply(const BlockProduct& product) {
  static const auto fastest = SupportedInstructionSets().back().multiply;
  fastest(product);
}

BlockProduct BlockOf(const GroupedGemm& p, int32_t group, Range rows, Range columns) {
  BlockProduct block{};
  block.out = ElementAt(p.out, p.out_type, rows.begin * p.n + columns.begin);
  block.out_stride = p.n;
  block.rows = rows.size;
  block.columns = columns.size;
  block.in_type = p.in_type;
  block.out_type = p.out_type;
  if (group != kNoGroup) {
    const void* matrix = ElementAt(p.rhs, p.in_type, group * p.k * p.n);
    block.depth = p.k;
    block.lhs = {ElementAt(p.lhs, p.in_type, rows.begin * p.k), p.k};
    if (p.transpose_rhs) {
      block.transpose = Transpose::kRhs;
      block.rhs = {ElementAt(matrix, p.in_type, columns.begin * p.k), p.k};
    } else {
      block.rhs = {ElementAt(matrix, p.in_type, columns.begin), p.n};
    }
    if (p.bias) block.addend = {ElementAt(p.bias, p.out_type, group * p.n + columns.begin), 0};
  }
  return block;
}

// Eigen's order of additions depends on the number of rows, and on the result's alignment.
void MultiplyRowByRow(const GroupedGemm& p, int32_t group, Range rows, Range columns) {
  alignas(64) char result[kBlockColumns * sizeof(double)];
  for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row) {
    BlockProduct block = BlockOf(p, group, {row, 1}, columns);
    void* out = std::exchange(block.out, result);
    Multiply(block);
    memcpy(out, result, columns.size * SizeOf(p.out_type));
  }
}

void MultiplyBlock(const GroupedWeightGrad& p, const GroupRows& reduced, Range rows,
                   Range columns) {
  BlockProduct block{};
  block.lhs = {ElementAt(p.lhs, p.in_type, reduced.rows.begin * p.k + rows.begin), p.k};
  block.rhs = {ElementAt(p.rhs, p.in_type, reduced.rows.begin * p.n + columns.begin), p.n};
  block.out =
      ElementAt(p.out, p.out_type, (reduced.group * p.k + rows.begin) * p.n + columns.begin);
  block.out_stride = p.n;
  if (p.accumulate) block.addend = {block.out, p.n};
  block.rows = rows.size;
  block.columns = columns.size;
  block.depth = reduced.rows.size;
  block.in_type = p.in_type;
  block.out_type = p.out_type;
  block.transpose = Transpose::kLhs;
  Multiply(block);
}

template <typename Function>
Tasks ForEachBlock(const GroupedGemm& problem, Function multiply) {
  AskForHugePages(problem.out, problem.groups.rows * problem.n * SizeOf(problem.out_type));
  std::vector<GroupRows> blocks = RowBlocks(problem.groups);
  const EvenRanges columns(problem.n, kBlockColumns);
  const int64_t count = blocks.size() * columns.count();
  return {count, [problem, columns, multiply, blocks = std::move(blocks)](int64_t task) {
            const auto& [group, rows] = blocks[task / columns.count()];
            multiply(problem, group, rows, columns[task % columns.count()]);
          }};
}

}  // namespace

Tasks TasksFor(const GroupedGemm& problem) {
  return ForEachBlock(problem, [](const auto&... block) { Multiply(BlockOf(block...)); });
}

Tasks RowByRowTasksFor(const GroupedGemm& problem) {
  return ForEachBlock(problem, MultiplyRowByRow);
}

Tasks TasksFor(const GroupedWeightGrad& problem) {
  const std::vector<int32_t> bounds = GroupBounds(problem.groups);
  std::vector<GroupRows> groups;
  for (int32_t group = 0; group < problem.groups.count; ++group) {
    const Range rows = {bounds[group], bounds[group + 1] - bounds[group]};
    if (rows.size > 0 || !problem.accumulate) groups.push_back({group, rows});
  }
  SortLongestFirst(groups);
  AskForHugePages(problem.out,
                  problem.groups.count * problem.k * problem.n * SizeOf(problem.out_type));
  const EvenRanges rows(problem.k, kBlockRows), columns(problem.n, kBlockColumns);
  const int64_t blocks = rows.count() * columns.count();
  const int64_t count = groups.size() * blocks;
  return {count, [problem, rows, columns, blocks, groups = std::move(groups)](int64_t task) {
            const int64_t block = task % blocks;
            MultiplyBlock(problem, groups[task / blocks], rows[block / columns.count()],
                          columns[block % columns.count()]);
          }};
}

}  // namespace te_jax::cpu
