#include "cc/ffi/router/decode.h"
#include "cc/ffi/serving/decode.h"
#include "cuda/serving/serving.h"
#include "cuda/sm90/products.h"

namespace te_jax::serving {
namespace {

Status LaunchFourBit(const FourBitGemm& problem, int32_t sm_margin, cudaStream_t stream) {
  TE_RETURN_IF_ERROR(sm90::CheckDevice());
  return Launch(problem, sm_margin, stream);
}

Status LaunchExperts(const FewTokens& experts, Buffer expert_ids, Buffer weights, bool weight_input,
                     int32_t sm_margin, cudaStream_t stream) {
  FewTokens problem = experts;
  TE_RETURN_IF_ERROR(DecodeSlots(&problem, expert_ids, weights, weight_input));
  TE_RETURN_IF_ERROR(sm90::CheckDevice());
  return Launch(problem, nullptr, sm_margin, stream);
}

Status LaunchLayer(const FewTokens& experts, Buffer x, Buffer matrix, Buffer bias,
                   Buffer selection_bias, Buffer mask, Result logits, Result expert_ids,
                   Result weights, Result counts, Result probabilities, Result squared_lse,
                   Result scratch, std::string_view score, bool normalize, float scale,
                   int32_t num_groups, int32_t top_groups, int32_t top_per_group, bool weight_input,
                   int32_t sm_margin, cudaStream_t stream) {
  FewTokens problem = experts;
  FewTokensRouter router{};
  TE_RETURN_IF_ERROR(router::DecodeRoute(
      &router.route, *logits, selection_bias, mask, expert_ids, weights, counts, probabilities,
      squared_lse, scratch, score, normalize, scale, num_groups, top_groups, top_per_group));
  TE_RETURN_IF_ERROR(DecodeSlots(&problem, *expert_ids, *weights, weight_input));
  TE_RETURN_IF_ERROR(DecodeLogits(&router, problem, x, matrix, bias, *logits));
  TE_RETURN_IF_ERROR(sm90::CheckDevice());
  return Launch(problem, &router, sm_margin, stream);
}

}  // namespace

TE_CUDA_HANDLER(te_grouped_gemm_four_bit, kFourBitGemm.Then(LaunchFourBit, "sm_margin"));
TE_CUDA_HANDLER(te_experts_up_four_bit, kFourBitUp.Then(LaunchFourBit, "sm_margin"));
TE_CUDA_HANDLER(te_experts_down_grad_four_bit, kFourBitDownGrad.Then(LaunchFourBit, "sm_margin"));
TE_CUDA_HANDLER(te_few_tokens_experts, kFewTokens.Then(LaunchExperts, "weight_input", "sm_margin"));
TE_CUDA_HANDLER(te_few_tokens_layer,
                kFewTokens.Then(LaunchLayer, "score", "normalize", "scale", "num_groups",
                                "top_groups", "top_per_group", "weight_input", "sm_margin"));

}  // namespace te_jax::serving
