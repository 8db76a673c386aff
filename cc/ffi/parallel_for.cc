#include "cc/ffi/parallel_for.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <utility>

#include "cc/ffi/buffers.h"

namespace te_jax {
namespace {

struct Loop {
  Loop(int64_t count, std::function<void(int64_t)> task)
      : count(count), task(std::move(task)), remaining(count) {}

  // The countdown is of tasks, not workers, so a worker that wakes too late delays nothing.
  void Work() {
    for (int64_t i = next++; i < count; i = next++) {
      ffi::Error error;
      try {
        task(i);
      } catch (const std::bad_alloc&) {
        error = ffi::Error(ffi::ErrorCode::kResourceExhausted, "te_jax: out of host memory");
      }
      remaining.CountDown(std::move(error));
    }
  }

  const int64_t count;
  const std::function<void(int64_t)> task;
  std::atomic<int64_t> next = 0;
  ffi::CountDownPromise remaining;
};

}  // namespace

ffi::Future ReadyFuture(const Status& status) {
  ffi::CountDownPromise promise(1);
  ffi::Future future(promise);
  promise.CountDown(ToError(status));
  return future;
}

ffi::Future ParallelFor(ffi::ThreadPool& pool, int64_t count, std::function<void(int64_t)> task) {
  if (count <= 0) return ReadyFuture(Status::Ok());
  auto loop = std::make_shared<Loop>(count, std::move(task));
  ffi::Future done(loop->remaining);
  const int64_t workers = std::min(count, pool.num_threads());
  for (int64_t worker = 1; worker < workers; ++worker) pool.Schedule([loop] { loop->Work(); });
  loop->Work();
  return done;
}

}  // namespace te_jax
