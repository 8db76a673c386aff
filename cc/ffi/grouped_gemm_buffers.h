#pragma once

#include "cc/base/grouped_gemm.h"
#include "cc/base/groups.h"
#include "cc/base/status.h"
#include "cc/ffi/buffers.h"

// The operands that the grouped GEMM's handlers share, whatever the backend.
namespace te_jax {

// `sizes` is s32[any], and the first `count` groups are local.
Status DecodeGroups(ffi::AnyBuffer sizes, int64_t count, int64_t rows, Groups* groups);

// The same from `offset` on, which is s32[1] or empty.
Status DecodeGroups(ffi::AnyBuffer sizes, ffi::AnyBuffer offset, int64_t count, int64_t rows,
                    Groups* groups);

// `bias` is [G, N] of the result's type, or empty.
Status DecodeGroupedGemm(ffi::AnyBuffer lhs, ffi::AnyBuffer rhs, ffi::AnyBuffer sizes,
                         ffi::AnyBuffer offset, ffi::AnyBuffer bias, ffi::AnyBuffer out,
                         bool transpose_rhs, GroupedGemm* problem);

// `initial` is what to add to, aliased to the result, or empty.
Status DecodeInitial(ffi::AnyBuffer initial, ffi::AnyBuffer out, bool* accumulate);

Status DecodeWeightGrad(ffi::AnyBuffer lhs, ffi::AnyBuffer rhs, ffi::AnyBuffer sizes,
                        ffi::AnyBuffer offset, ffi::AnyBuffer initial, ffi::AnyBuffer out,
                        GroupedWeightGrad* problem);

// Binds those five operands and the result. A backend appends its own arguments.
inline auto BindGroupedBuffers() {
  return ffi::Ffi::Bind()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>()
      .Ret<ffi::AnyBuffer>();
}

}  // namespace te_jax
