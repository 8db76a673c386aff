#include "cc/ffi/experts/decode.h"
#include "cc/ffi/gemm/v2.h"

namespace te_jax::experts {

using gemm::LaunchWgmma;

TE_CUDA_HANDLER(te_experts_up, kUp.Then(LaunchWgmma<ExpertsUp>, "sm_margin"));
TE_CUDA_HANDLER(te_experts_up_fp8, kFp8Up.Then(LaunchWgmma<Fp8ExpertsUp>, "sm_margin"));
TE_CUDA_HANDLER(te_experts_down, kDown.Then(LaunchWgmma<ExpertsProduct>, "sm_margin"));
TE_CUDA_HANDLER(te_experts_down_grad, kDownGrad.Then(LaunchWgmma<ExpertsDownGrad>, "sm_margin"));
TE_CUDA_HANDLER(te_experts_down_grad_fp8,
                kFp8DownGrad.Then(LaunchWgmma<Fp8ExpertsDownGrad>, "sm_margin"));
TE_CUDA_HANDLER(te_experts_input_grad, kInputGrad.Then(LaunchWgmma<ExpertsProduct>, "sm_margin"));
TE_CUDA_HANDLER(te_experts_weight_grad,
                kWeightGrad.Then(LaunchWgmma<ExpertsWeightGrad>, "sm_margin"));

}  // namespace te_jax::experts
