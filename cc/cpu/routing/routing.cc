#include "cc/cpu/routing/routing.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cc/base/router.h"

namespace te_jax::routing {
namespace {

struct OneThread : RowsInMemory<1> {
  bool Leads() const { return true; }
  uint32_t Max(uint32_t key) const { return key; }
  int32_t Min(int32_t id) const { return id; }
  int32_t Sum(int32_t count) const { return count; }
  float Sum(float value) const { return value; }
};

void Sort(const SortSlots& sort) {
  int32_t* next = sort.histograms;
  std::fill_n(next, sort.Bins(), 0);
  for (int32_t slot = 0; slot < sort.slots; ++slot) ++next[sort.Bin(slot)];
  std::copy_n(next, sort.num_experts, sort.group_sizes);
  std::exclusive_scan(next, next + sort.Bins(), next, 0);
  for (int32_t slot = 0; slot < sort.slots; ++slot) {
    const int32_t bin = sort.Bin(slot);
    sort.Place(slot, bin, next[bin]++);
  }
}

}  // namespace

cpu::Tasks Split(const Route& route) {
  return {route.shares, [route](int64_t share) {
            Router<OneThread>(route, {{0, route.num_experts}}, share).Run();
          }};
}

cpu::Tasks Split(const SortSlots& sort) {
  return {1, [sort](int64_t) { Sort(sort); }};
}

}  // namespace te_jax::routing
