#pragma once

#include <cstdint>
#include <string_view>

#include "cc/base/experts.h"
#include "cc/base/fp8.h"
#include "cc/ffi/handler.h"

namespace te_jax::experts {

// Where an operand that ends in `_up` is present, its namesake holds only the gate. `thin` and
// `factor` are an Update's rows and matrices, or absent.
Status DecodeUp(ExpertsUp* problem, Buffer x, Buffer wi, Buffer wi_up, Buffer bi, Buffer bi_up,
                Buffer sizes, Buffer slots, Buffer input_weights, Buffer thin, Buffer factor,
                Buffer factor_up, Result act, Result pre, std::string_view activation, float alpha,
                float limit, float up_bias, int32_t top_k);
inline constexpr Decoder kUp(DecodeUp, "activation", "alpha", "limit", "up_bias", "top_k");

// Even when it is absent, `pre` has the type that the kernel rounds to.
Status DecodeFp8Up(Fp8ExpertsUp* problem, Buffer rows, Buffer row_scales, Buffer wi,
                   Buffer wi_scales, Buffer wi_up, Buffer wi_up_scales, Buffer bi, Buffer bi_up,
                   Buffer sizes, Buffer slots, Buffer input_weights, Result act, Result act_scales,
                   Result pre, std::string_view activation, float alpha, float limit, float up_bias,
                   int32_t top_k);
inline constexpr Decoder kFp8Up(DecodeFp8Up, "activation", "alpha", "limit", "up_bias", "top_k");

Status DecodeDown(ExpertsProduct* problem, Buffer act, Buffer wo, Buffer bo, Buffer sizes,
                  Buffer thin, Buffer factor, Result out);
inline constexpr Decoder kDown(DecodeDown);

Status DecodeDownGrad(ExpertsDownGrad* problem, Buffer dy, Buffer wo, Buffer pre, Buffer sizes,
                      Buffer slots, Buffer weights, Buffer thin, Buffer factor, Result dpre,
                      Result weighted_act, Result parts, std::string_view activation, float alpha,
                      float limit, float up_bias, int32_t top_k);
inline constexpr Decoder kDownGrad(DecodeDownGrad, "activation", "alpha", "limit", "up_bias",
                                   "top_k");

Status DecodeFp8DownGrad(Fp8ExpertsDownGrad* problem, Buffer rows, Buffer row_scales, Buffer wo,
                         Buffer wo_scales, Buffer pre, Buffer sizes, Buffer slots, Buffer weights,
                         Result dpre, Result weighted_act, Result parts, Result dpre_values,
                         Result dpre_scales, std::string_view activation, float alpha, float limit,
                         float up_bias, int32_t top_k);
inline constexpr Decoder kFp8DownGrad(DecodeFp8DownGrad, "activation", "alpha", "limit", "up_bias",
                                      "top_k");

Status DecodeInputGrad(ExpertsProduct* problem, Buffer dpre, Buffer gate, Buffer up, Buffer sizes,
                       Buffer thin, Buffer factor, Result out);
inline constexpr Decoder kInputGrad(DecodeInputGrad);

// `initial` is what to add to, aliased to `out`, or absent. `initial_up` is the same for `out_up`,
// which is present only with a separate gate.
Status DecodeWeightGrad(ExpertsWeightGrad* problem, Buffer lhs, Buffer rhs, Buffer sizes,
                        Buffer slots, Buffer initial, Buffer initial_up, Result out, Result out_up,
                        bool gather_lhs, int32_t top_k);
inline constexpr Decoder kWeightGrad(DecodeWeightGrad, "gather_lhs", "top_k");

// The parts that the stages in 4 bits share with those above.

// The update of a product with `n` columns, whose matrices are [E, K, N] unless `is_transposed`.
Status DecodeUpdate(Buffer thin, Buffer factor, ffi::DataType type, const Groups& groups, int64_t n,
                    bool is_transposed, Update* update);
// That of an up product, whose halves have `size` columns.
Status DecodeUpUpdate(Buffer thin, Buffer factor, Buffer factor_up, ffi::DataType type,
                      const Groups& groups, const Activation& activation, int64_t size,
                      Update* update);
Status DecodeDownGradButWo(ExpertsDownGrad* problem, Buffer dy, Buffer pre, Buffer sizes,
                           Buffer slots, Buffer weights, Buffer thin, Buffer factor, Result dpre,
                           Result weighted_act, Result parts, std::string_view activation,
                           float alpha, float limit, float up_bias, int32_t top_k);

}  // namespace te_jax::experts
