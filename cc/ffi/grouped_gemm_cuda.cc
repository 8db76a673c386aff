#include <cuda_runtime_api.h>

#include "cc/base/scratch.h"
#include "cc/ffi/grouped_gemm_buffers.h"
#include "cc/ffi/registry.h"
#include "cuda/portable/grouped_gemm.h"
#include "cuda/sm90/grouped_gemm.h"
#include "cuda/v1/grouped_gemm.h"

namespace te_jax {
namespace {

using ffi::AnyBuffer;
using ffi::Result;

int64_t ScratchBytes(const GroupedGemm& p) { return GroupedGemmScratchBytes(p.groups.count); }

int64_t ScratchBytes(const GroupedWeightGrad& p) {
  return WeightGradScratchBytes(p.groups.count, p.groups.rows, p.k, p.n);
}

template <typename Problem>
Status LaunchV2(const Problem& problem, AnyBuffer scratch, bool force_portable, int32_t sm_margin,
                cudaStream_t stream) {
  TE_RETURN_IF_ERROR(CheckBuffer(scratch, "the scratch", ffi::U8, {ScratchBytes(problem)}));
  if (!force_portable && sm90::Supports(problem)) {
    return sm90::Launch(problem, scratch.untyped_data(), sm_margin, stream);
  }
  // The portable kernel's blocks are short-lived, so it needs no margin to let collectives in.
  return portable::Launch(problem, scratch.untyped_data(), stream);
}

template <typename Problem>
Status RunV1(const Problem& problem, bool allow_tf32, cudaStream_t stream,
             ffi::ScratchAllocator& allocator) {
  constexpr size_t kAlignment = 16;
  const auto allocate = [&](int64_t bytes) {
    return allocator.Allocate(bytes, kAlignment).value_or(nullptr);
  };
  return v1::Run(problem, {stream, allow_tf32, allocate});
}

ffi::Error GroupedGemmV2(AnyBuffer lhs, AnyBuffer rhs, AnyBuffer sizes, AnyBuffer offset,
                         AnyBuffer bias, Result<AnyBuffer> out, Result<AnyBuffer> scratch,
                         bool force_portable, int32_t sm_margin, cudaStream_t stream,
                         bool transpose_rhs) {
  GroupedGemm problem;
  const Status status =
      DecodeGroupedGemm(lhs, rhs, sizes, offset, bias, *out, transpose_rhs, &problem);
  return ToError(status.ok() ? LaunchV2(problem, *scratch, force_portable, sm_margin, stream)
                             : status);
}

ffi::Error WeightGradV2(AnyBuffer lhs, AnyBuffer rhs, AnyBuffer sizes, AnyBuffer offset,
                        AnyBuffer initial, Result<AnyBuffer> out, Result<AnyBuffer> scratch,
                        bool force_portable, int32_t sm_margin, cudaStream_t stream) {
  GroupedWeightGrad problem;
  const Status status = DecodeWeightGrad(lhs, rhs, sizes, offset, initial, *out, &problem);
  return ToError(status.ok() ? LaunchV2(problem, *scratch, force_portable, sm_margin, stream)
                             : status);
}

ffi::Error GroupedGemmV1(AnyBuffer lhs, AnyBuffer rhs, AnyBuffer sizes, AnyBuffer offset,
                         AnyBuffer bias, Result<AnyBuffer> out, bool allow_tf32,
                         cudaStream_t stream, ffi::ScratchAllocator allocator, bool transpose_rhs) {
  GroupedGemm problem;
  const Status status =
      DecodeGroupedGemm(lhs, rhs, sizes, offset, bias, *out, transpose_rhs, &problem);
  return ToError(status.ok() ? RunV1(problem, allow_tf32, stream, allocator) : status);
}

ffi::Error WeightGradV1(AnyBuffer lhs, AnyBuffer rhs, AnyBuffer sizes, AnyBuffer offset,
                        AnyBuffer initial, Result<AnyBuffer> out, bool allow_tf32,
                        cudaStream_t stream, ffi::ScratchAllocator allocator) {
  GroupedWeightGrad problem;
  const Status status = DecodeWeightGrad(lhs, rhs, sizes, offset, initial, *out, &problem);
  return ToError(status.ok() ? RunV1(problem, allow_tf32, stream, allocator) : status);
}

auto BindV2() {
  return BindGroupedBuffers()
      .Ret<AnyBuffer>()
      .Attr<bool>("portable")
      .Attr<int32_t>("sm_margin")
      .Ctx<ffi::PlatformStream<cudaStream_t>>();
}

auto BindV1() {
  return BindGroupedBuffers()
      .Attr<bool>("allow_tf32")
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Ctx<ffi::ScratchAllocator>();
}

TE_REGISTER_HANDLER(te_grouped_gemm_v2, "CUDA", GroupedGemmV2, BindV2().Attr<bool>("transpose_rhs"),
                    {ffi::Traits::kCmdBufferCompatible});

TE_REGISTER_HANDLER(te_grouped_weight_grad_v2, "CUDA", WeightGradV2, BindV2(),
                    {ffi::Traits::kCmdBufferCompatible});

TE_REGISTER_HANDLER(te_grouped_gemm_v1, "CUDA", GroupedGemmV1,
                    BindV1().Attr<bool>("transpose_rhs"));

TE_REGISTER_HANDLER(te_grouped_weight_grad_v1, "CUDA", WeightGradV1, BindV1());

}  // namespace
}  // namespace te_jax
