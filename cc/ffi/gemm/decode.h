#pragma once

#include <cstdint>

#include "cc/base/fp8.h"
#include "cc/base/gemm.h"
#include "cc/base/groups.h"
#include "cc/ffi/handler.h"

namespace te_jax::gemm {

// The operands share a type. The result has it too, or is fp32 if they are narrower.
Status DecodeTypes(Buffer lhs, Buffer rhs, Buffer out, DType* in_type, DType* out_type);

// `sizes` is s32[any], and the first `count` groups are local.
Status DecodeGroups(Buffer sizes, int64_t count, int64_t rows, Groups* groups);

// Checks quantised rows [M, K] and their scales.
Status CheckFp8Rows(Buffer values, Buffer scales, int64_t m, int64_t k);

// `offset` is s32[1] and `bias` is [G, N] of the result's type. Either may be absent.
Status DecodeGroupedGemm(GroupedGemm* problem, Buffer lhs, Buffer rhs, Buffer sizes, Buffer offset,
                         Buffer bias, Result out, bool transpose_rhs);
inline constexpr Decoder kGroupedGemm(DecodeGroupedGemm, "transpose_rhs");

// `initial` is what to add to, aliased to the result, or absent.
Status DecodeWeightGrad(GroupedWeightGrad* problem, Buffer lhs, Buffer rhs, Buffer sizes,
                        Buffer offset, Buffer initial, Result out);
inline constexpr Decoder kWeightGrad(DecodeWeightGrad);

Status DecodeFp8GroupedGemm(Fp8GroupedGemm* problem, Buffer lhs, Buffer lhs_scales, Buffer rhs,
                            Buffer rhs_scales, Buffer sizes, Buffer offset, Buffer bias,
                            Result out);
inline constexpr Decoder kFp8GroupedGemm(DecodeFp8GroupedGemm);

}  // namespace te_jax::gemm
