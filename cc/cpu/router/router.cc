#include "cc/cpu/router/router.h"

#include <cstdint>

#include "cc/base/router.h"

namespace te_jax::router {
namespace {

struct OneThread : RowsInMemory<1> {
  bool Leads() const { return true; }
  uint32_t Max(uint32_t key) const { return key; }
  int32_t Min(int32_t id) const { return id; }
  int32_t Sum(int32_t count) const { return count; }
  float Sum(float value) const { return value; }
};

}  // namespace

cpu::Tasks TasksFor(const Route& route) {
  return {route.shares, [route](int64_t share) {
            Scores::With(route.score, [&](auto score) {
              Router<decltype(score), OneThread>(route, {{0, route.num_experts}}, share).Run();
            });
          }};
}

}  // namespace te_jax::router
