#pragma once

#include "cc/base/gemm.h"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/math_16bit.cuh"
#include "cuda/sm90/partials.h"
#include "cuda/sm90/store_epilogue.cuh"

namespace te_jax::sm90 {

// Lists a weight gradient's work, multiplies, and adds up any partial tiles. `rows` loads the left
// operand and `columns` the right one. With two results, `out_up` is the second.
template <int kResults = 1, typename Rows, typename Columns>
Status LaunchWeightGrad(const GroupedWeightGrad& problem, const Rows& rows, const Columns& columns,
                        const Launcher& launcher, void* out_up = nullptr) {
  constexpr Divided kDivided = Rows::kGathers ? Divided::kRows : Divided::kColumns;
  const Strips strips = kResults == 2 ? Strips::Gated(problem.n) : Strips::Adjacent(problem.n);
  // The scratch is sized for one result, which has room for pieces whenever two want them.
  const bool may_use_pieces =
      WeightGradMayUsePieces(problem.groups.rows, problem.k, strips.columns);
  const WeightGradSchedule schedule{int32_t(problem.k), strips.Tiles()};
  auto* work = static_cast<WorkList*>(launcher.scratch);
  float* partials = static_cast<float*>(launcher.scratch) +
                    GroupedGemmScratchBytes(problem.groups.count) / sizeof(float);
  TE_RETURN_IF_ERROR(ListWeightGradWork(problem, schedule, may_use_pieces, work, launcher.stream));
  const auto multiply = [&](auto element, auto result) {
    using Out = decltype(result);
    Product<Math16Bit<decltype(element), kDivided, Out>, WeightGradSchedule, Rows, Columns,
            StoreEpilogue<Out, true, kResults>>
        product{rows, columns, {}, {}, schedule, strips, work};
    TE_RETURN_IF_ERROR(product.epilogue.template Init<kDivided>(problem, out_up, partials));
    return LaunchProduct(product, launcher);
  };
  TE_RETURN_IF_ERROR(WithElementType(problem.in_type, [&](auto element) {
    return problem.out_type == DType::kF32 ? multiply(element, float{})
                                           : multiply(element, element);
  }));
  if (!may_use_pieces) return Status::Ok();
  return AddPartials(problem, out_up, strips, schedule, work, partials, launcher.stream);
}

}  // namespace te_jax::sm90
