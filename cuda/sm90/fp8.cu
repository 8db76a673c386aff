#include "cuda/sm90/fp8.h"
#include "cuda/sm90/fp8_up_epilogue.cuh"
#include "cuda/sm90/math_fp8.cuh"
#include "cuda/sm90/ragged_rows.cuh"
#include "cuda/sm90/store_epilogue.cuh"
#include "cuda/sm90/tma_loaders.cuh"

namespace te_jax::sm90 {
namespace {

template <typename T, typename Epilogue>
Status LaunchFp8(const Epilogue& epilogue, const Groups& groups, const void* rows,
                 const void* weights, const Fp8Scales& scales, int64_t depth, const Strips& strips,
                 UnusedRows unused, const Launcher& launcher) {
  Product<MathFp8<T>, ProductSchedule, RowLoader<Split::kRows>, ColumnLoader<Weights<Major::K>>,
          Epilogue>
      product{};
  const int64_t pairs = depth / 2;
  TE_RETURN_IF_ERROR(product.rows.Init(rows, groups.rows, pairs));
  product.epilogue = epilogue;
  product.math.scales.Init(scales, groups.rows, strips);
  return LaunchRaggedRows(product, groups, weights, pairs, strips, unused, launcher);
}

}  // namespace

Status Launch(const Fp8GroupedGemm& problem, void* scratch, int sm_margin, cudaStream_t stream) {
  const GroupedGemm& p = problem.product;
  return WithElementType(p.out_type, [&](auto element) {
    using T = decltype(element);
    StoreEpilogue<T, false> epilogue{};
    TE_RETURN_IF_ERROR(epilogue.template Init<Split::kRows>(p));
    return LaunchFp8<T>(epilogue, p.groups, p.lhs, p.rhs, problem.scales, p.k,
                        Strips::Adjacent(p.n), UnusedRows::kZero, {scratch, sm_margin, stream});
  });
}

Status Launch(const Fp8ExpertsUp& problem, void* scratch, int sm_margin, cudaStream_t stream) {
  const ExpertsUp& p = problem.up;
  return WithElementType(p.type, [&](auto element) {
    using T = decltype(element);
    return LaunchFp8<T>(Fp8UpEpilogue<T>{p, problem.act_scales}, p.groups, p.x, p.wi,
                        problem.scales, p.hidden_size, StripsOf(p), UnusedRows::kSkip,
                        {scratch, sm_margin, stream});
  });
}

}  // namespace te_jax::sm90
