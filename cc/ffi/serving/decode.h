#pragma once

#include <cstdint>
#include <string_view>

#include "cc/base/serving/problems.h"
#include "cc/ffi/handler.h"

// Matrices are three operands: values, scales and a bias. The types of the first two tell the
// format. Where those that begin with `up` are present, those of `wi` hold only the gate. `thin`
// and `factor` are an Update's rows and matrices, or absent.
namespace te_jax::serving {

Status DecodeFourBitGemm(FourBitGemm* problem, Buffer lhs, Buffer words, Buffer scales, Buffer bias,
                         Buffer sizes, Buffer offset, Buffer thin, Buffer factor, Result out,
                         Result tiles, bool transpose_rhs);
inline constexpr Decoder kFourBitGemm(DecodeFourBitGemm, "transpose_rhs");

Status DecodeFourBitUp(FourBitGemm* problem, Buffer x, Buffer wi, Buffer wi_scales, Buffer bi,
                       Buffer up, Buffer up_scales, Buffer up_bias, Buffer sizes, Buffer slots,
                       Buffer input_weights, Buffer thin, Buffer factor, Buffer factor_up,
                       Result act, Result pre, Result tiles, std::string_view activation,
                       float alpha, float limit, float up_offset, int32_t top_k);
inline constexpr Decoder kFourBitUp(DecodeFourBitUp, "activation", "alpha", "limit", "up_bias",
                                    "top_k");

Status DecodeFourBitDownGrad(FourBitGemm* problem, Buffer dy, Buffer words, Buffer scales,
                             Buffer pre, Buffer sizes, Buffer slots, Buffer weights, Buffer thin,
                             Buffer factor, Result dpre, Result weighted_act, Result parts,
                             Result tiles, std::string_view activation, float alpha, float limit,
                             float up_offset, int32_t top_k);
inline constexpr Decoder kFourBitDownGrad(DecodeFourBitDownGrad, "activation", "alpha", "limit",
                                          "up_bias", "top_k");

// The experts, still without their ids and weights. All results but `y` are scratch.
Status DecodeFewTokens(FewTokens* problem, Buffer x, Buffer wi, Buffer wi_scales, Buffer bi,
                       Buffer up, Buffer up_scales, Buffer up_bias, Buffer wo, Buffer wo_scales,
                       Buffer bo, Result y, Result act, Result rows, Result indices, Result tiles,
                       std::string_view activation, float alpha, float limit, float up_offset,
                       int32_t top_k, int32_t all_experts);
inline constexpr Decoder kFewTokens(DecodeFewTokens, "activation", "alpha", "limit", "up_bias",
                                    "top_k", "all_experts");

Status DecodeSlots(FewTokens* problem, Buffer expert_ids, Buffer weights, bool weight_input);

// `router` has its `route` already.
Status DecodeLogits(FewTokensRouter* router, const FewTokens& experts, Buffer x, Buffer matrix,
                    Buffer bias, Buffer logits);

}  // namespace te_jax::serving
