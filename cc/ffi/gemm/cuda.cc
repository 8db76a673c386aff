#include <cuda_runtime_api.h>

#include "cc/ffi/gemm/decode.h"
#include "cc/ffi/gemm/v2.h"
#include "cuda/common/loading.h"
#include "cuda/gemm/portable/grouped_gemm.h"
#include "cuda/gemm/v1/grouped_gemm.h"

namespace te_jax::gemm {
namespace {

template <typename Problem>
Status LaunchV2(const Problem& problem, Result scratch, bool is_portable, int32_t sm_margin,
                cudaStream_t stream) {
  if (!is_portable) return LaunchWgmma(problem, scratch, sm_margin, stream);
  TE_RETURN_IF_ERROR(CheckScratch(problem, *scratch));
  // The portable kernel's blocks are short-lived, so it needs no margin to let collectives in.
  return portable::Launch(problem, Data(*scratch), stream);
}

template <typename Problem>
Status LaunchV1(const Problem& problem, bool allow_tf32, cudaStream_t stream,
                ffi::ScratchAllocator allocator) {
  constexpr size_t kAlignment = 16;
  const auto allocate = [&](int64_t bytes) {
    return allocator.Allocate(bytes, kAlignment).value_or(nullptr);
  };
  return v1::Run(problem, {stream, allow_tf32, allocate});
}

ffi::Error InitializeV1(cudaStream_t stream) {
  const Status status = LoadKernels();
  return ToError(status.ok() ? v1::Initialize(stream) : status);
}

XLA_FFI_DEFINE_HANDLER(kInitializeV1, InitializeV1,
                       ffi::Ffi::BindInitialize().Ctx<ffi::PlatformStream<cudaStream_t>>());

TE_CUDA_HANDLER(te_grouped_gemm_v2,
                kGroupedGemm.Then(LaunchV2<GroupedGemm>, "portable", "sm_margin"));
TE_CUDA_HANDLER(te_grouped_weight_grad_v2,
                kWeightGrad.Then(LaunchV2<GroupedWeightGrad>, "portable", "sm_margin"));
TE_CUDA_HANDLER(te_grouped_gemm_fp8,
                kFp8GroupedGemm.Then(LaunchWgmma<Fp8GroupedGemm>, "sm_margin"));

TE_UNCAPTURED_CUDA_HANDLER(te_grouped_gemm_v1, kInitializeV1,
                           kGroupedGemm.Then(LaunchV1<GroupedGemm>, "allow_tf32"));
TE_UNCAPTURED_CUDA_HANDLER(te_grouped_weight_grad_v1, kInitializeV1,
                           kWeightGrad.Then(LaunchV1<GroupedWeightGrad>, "allow_tf32"));

}  // namespace
}  // namespace te_jax::gemm
