#include "cuda/sm90/down_grad_epilogue.cuh"
#include "cuda/sm90/gather_loaders.cuh"
#include "cuda/sm90/math_16bit.cuh"
#include "cuda/sm90/products.h"
#include "cuda/sm90/ragged_rows.cuh"
#include "cuda/sm90/tma_loaders.cuh"
#include "cuda/sm90/up_epilogue.cuh"

namespace te_jax::sm90 {
namespace {

// Multiplies each sorted row's token by its expert's matrix, and hands the tiles to `epilogue`.
template <typename T, typename Columns, typename Epilogue>
Status LaunchGathered(const void* tokens, const Columns& columns, const Epilogue& epilogue,
                      const Strips& strips, const Launcher& launcher) {
  const auto& problem = epilogue.problem;
  Product<Math16Bit<T, Divided::kRows>, ProductSchedule, GatheredRows, Columns, Epilogue> product{
      {}, columns, epilogue};
  product.rows.Init(tokens, problem.hidden_size, problem.row_slots);
  return LaunchRaggedRows(product, problem.groups, problem.hidden_size, strips, UnusedRows::kSkip,
                          launcher);
}

}  // namespace

Status Launch(const ExpertsUp& p, const Launcher& launcher) {
  const Strips strips = StripsOf(p);
  ColumnLoader<HalfMatrices<Major::MN>> wi;
  TE_RETURN_IF_ERROR(wi.Init(p.wi, p.groups.count, p.hidden_size, strips));
  return WithElementType(p.type, [&](auto element) {
    using T = decltype(element);
    return LaunchGathered<T>(p.x, wi, UpEpilogue<T>{{p}}, strips, launcher);
  });
}

Status Launch(const ExpertsDownGrad& p, const Launcher& launcher) {
  const Strips strips = Strips::Adjacent(p.expert_size);
  ColumnLoader<Matrices<Major::K>> wo;
  TE_RETURN_IF_ERROR(wo.Init(p.wo, p.groups.count, p.hidden_size, p.expert_size));
  return WithElementType(p.type, [&](auto element) {
    using T = decltype(element);
    return LaunchGathered<T>(p.dy, wo, DownGradEpilogue<T>{{p}}, strips, launcher);
  });
}

}  // namespace te_jax::sm90
