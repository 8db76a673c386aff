#pragma once

#include <cstdint>
#include <functional>

namespace te_jax::cpu {

// `run(i)` for each i in [0, count), on any threads and in any order, solves the problem. Each task
// owns a block of the result and the blocks ignore the number of threads, so the bits do too.
struct Tasks {
  int64_t count;
  std::function<void(int64_t)> run;
};

}  // namespace te_jax::cpu
