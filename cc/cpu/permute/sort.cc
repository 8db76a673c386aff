#include <algorithm>
#include <cstdint>
#include <utility>

#include "cc/cpu/permute/permute.h"

namespace te_jax::permute {
namespace {

void Sort(const SortSlots& sort) {
  int32_t* next = sort.histograms;
  std::fill_n(next, sort.Bins(), 0);
  for (int32_t slot = 0; slot < sort.slots; ++slot) ++next[sort.Bin(slot)];
  std::copy_n(next, sort.num_experts, sort.group_sizes);
  // Not std::exclusive_scan, which GCC 8's library lacks.
  for (int32_t bin = 0, start = 0; bin < sort.Bins(); ++bin) {
    start += std::exchange(next[bin], start);
  }
  for (int32_t slot = 0; slot < sort.slots; ++slot) {
    const int32_t bin = sort.Bin(slot);
    sort.Place(slot, bin, next[bin]++);
  }
}

}  // namespace

cpu::Tasks TasksFor(const SortSlots& sort) {
  return {1, [sort](int64_t) { Sort(sort); }};
}

}  // namespace te_jax::permute
