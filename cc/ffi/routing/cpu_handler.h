#pragma once

#include <utility>

#include "cc/base/status.h"
#include "cc/base/tasks.h"
#include "cc/ffi/parallel_for.h"
#include "cc/ffi/registry.h"

namespace te_jax {

// A handler that takes what `decode` takes, and then the thread pool.
template <typename Problem, typename... Arguments>
auto CpuHandler(Status (*decode)(Problem*, Arguments...), cpu::Tasks (*split)(const Problem&)) {
  return [decode, split](Arguments... arguments, ffi::ThreadPool pool) {
    Problem problem;
    if (const Status status = decode(&problem, arguments...); !status.ok()) {
      return ReadyFuture(status);
    }
    cpu::Tasks tasks = split(problem);
    return ParallelFor(pool, tasks.count, std::move(tasks.run));
  };
}

}  // namespace te_jax

// Registers the target `name` from the functions Bind<Problem>, Decode<Problem> and Split in scope.
#define TE_REGISTER_CPU(name, Problem)                                 \
  TE_REGISTER_HANDLER(name, "cpu", CpuHandler(Decode##Problem, Split), \
                      Bind##Problem().Ctx<ffi::ThreadPool>())
