#include <utility>

#include "cc/cpu/grouped_gemm.h"
#include "cc/ffi/grouped_gemm_buffers.h"
#include "cc/ffi/parallel_for.h"
#include "cc/ffi/registry.h"

namespace te_jax {
namespace {

using ffi::AnyBuffer;

ffi::Future Run(ffi::ThreadPool& pool, cpu::Tasks tasks) {
  return ParallelFor(pool, tasks.count, std::move(tasks.run));
}

ffi::Future GroupedGemmCpu(AnyBuffer lhs, AnyBuffer rhs, AnyBuffer sizes, AnyBuffer offset,
                           AnyBuffer bias, ffi::Result<AnyBuffer> out, bool transpose_rhs,
                           ffi::ThreadPool pool) {
  GroupedGemm problem;
  const Status status =
      DecodeGroupedGemm(lhs, rhs, sizes, offset, bias, *out, transpose_rhs, &problem);
  return status.ok() ? Run(pool, cpu::Split(problem)) : ReadyFuture(status);
}

ffi::Future WeightGradCpu(AnyBuffer lhs, AnyBuffer rhs, AnyBuffer sizes, AnyBuffer offset,
                          AnyBuffer initial, ffi::Result<AnyBuffer> out, ffi::ThreadPool pool) {
  GroupedWeightGrad problem;
  const Status status = DecodeWeightGrad(lhs, rhs, sizes, offset, initial, *out, &problem);
  return status.ok() ? Run(pool, cpu::Split(problem)) : ReadyFuture(status);
}

TE_REGISTER_HANDLER(te_grouped_gemm_cpu, "cpu", GroupedGemmCpu,
                    BindGroupedBuffers().Attr<bool>("transpose_rhs").Ctx<ffi::ThreadPool>());

TE_REGISTER_HANDLER(te_grouped_weight_grad_cpu, "cpu", WeightGradCpu,
                    BindGroupedBuffers().Ctx<ffi::ThreadPool>());

}  // namespace
}  // namespace te_jax
