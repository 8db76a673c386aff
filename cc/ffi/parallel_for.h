#pragma once

#include <cstdint>
#include <functional>

#include "cc/base/status.h"
#include "xla/ffi/api/ffi.h"

namespace te_jax {

namespace ffi = xla::ffi;

// A future that already holds `status`, for a handler that ends early.
ffi::Future ReadyFuture(const Status& status);

// Runs `task(i)` for each i in [0, count), on the calling thread and XLA's pool, and returns a
// future that is ready after the last one. No thread ever waits for another.
//
// Tasks may outlive the handler. XLA keeps the buffers' data alive until then, but not the
// `ffi::AnyBuffer`s that describe it, so `task` captures plain pointers and sizes by value.
ffi::Future ParallelFor(ffi::ThreadPool& pool, int64_t count, std::function<void(int64_t)> task);

}  // namespace te_jax
