#include "cuda/sm90/fp8_down_grad_epilogue.cuh"
#include "cuda/sm90/fp8_up_epilogue.cuh"
#include "cuda/sm90/math_fp8.cuh"
#include "cuda/sm90/products.h"
#include "cuda/sm90/ragged_rows.cuh"
#include "cuda/sm90/store_epilogue.cuh"
#include "cuda/sm90/tma_loaders.cuh"

namespace te_jax::sm90 {
namespace {

// The loaders see each pair of elements as one of 16 bits, so the depth is counted in `pairs`.
template <typename T, typename Columns, typename Epilogue>
Status LaunchFp8(const void* rows, const Columns& columns, const Epilogue& epilogue,
                 const Groups& groups, const Fp8Scales& scales, int64_t pairs, const Strips& strips,
                 UnusedRows unused, const Launcher& launcher) {
  Product<MathFp8<T>, ProductSchedule, RowLoader<Divided::kRows>, Columns, Epilogue> product{
      {}, columns, epilogue};
  TE_RETURN_IF_ERROR(product.rows.Init(rows, groups.rows, pairs, pairs));
  product.math.scales.Init(scales, groups.rows, strips);
  return LaunchRaggedRows(product, groups, pairs, strips, unused, launcher);
}

}  // namespace

Status Launch(const Fp8GroupedGemm& problem, const Launcher& launcher) {
  const GroupedGemm& p = problem.product;
  const int64_t pairs = p.k / 2;
  ColumnLoader<Matrices<Major::K>> rhs;
  TE_RETURN_IF_ERROR(rhs.Init(p.rhs, p.groups.count, pairs, p.n));
  return WithElementType(p.out_type, [&](auto element) {
    using T = decltype(element);
    StoreEpilogue<T, false> epilogue{};
    TE_RETURN_IF_ERROR(epilogue.template Init<Divided::kRows>(p));
    return LaunchFp8<T>(p.lhs, rhs, epilogue, p.groups, problem.scales, pairs,
                        Strips::Adjacent(p.n), UnusedRows::kZero, launcher);
  });
}

Status Launch(const Fp8ExpertsUp& problem, const Launcher& launcher) {
  const ExpertsUp& p = problem.up;
  const int64_t pairs = p.hidden_size / 2;
  const Strips strips = StripsOf(p);
  ColumnLoader<HalfMatrices<Major::K>> wi;
  TE_RETURN_IF_ERROR(wi.Init({p.wi.gate, p.wi.up, p.wi.stride / 2}, p.groups.count, pairs, strips));
  return WithElementType(p.type, [&](auto element) {
    using T = decltype(element);
    return LaunchFp8<T>(p.x, wi, Fp8UpEpilogue<T>{p, strips, problem.act_scales}, p.groups,
                        problem.scales, pairs, strips, UnusedRows::kSkip, launcher);
  });
}

Status Launch(const Fp8ExpertsDownGrad& problem, const Launcher& launcher) {
  const ExpertsDownGrad& p = problem.down_grad;
  const int64_t pairs = p.hidden_size / 2;
  ColumnLoader<Matrices<Major::K>> wo;
  TE_RETURN_IF_ERROR(wo.Init(p.wo, p.groups.count, pairs, p.expert_size));
  return WithElementType(p.type, [&](auto element) {
    using T = decltype(element);
    const Fp8DownGradEpilogue<T> epilogue{p, problem.dpre_values, problem.dpre_scales};
    return LaunchFp8<T>(p.dy, wo, epilogue, p.groups, problem.scales, pairs,
                        Strips::Adjacent(p.expert_size), UnusedRows::kSkip, launcher);
  });
}

}  // namespace te_jax::sm90
