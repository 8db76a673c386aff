#include "cuda/sm90/down_grad_epilogue.cuh"
#include "cuda/sm90/gather_loaders.cuh"
#include "cuda/sm90/math_16bit.cuh"
#include "cuda/sm90/products.h"
#include "cuda/sm90/ragged_rows.cuh"
#include "cuda/sm90/sequels.cuh"
#include "cuda/sm90/tma_loaders.cuh"
#include "cuda/sm90/up_epilogue.cuh"

namespace te_jax::sm90 {
namespace {

// Multiplies each sorted row's token by its expert's matrix, and hands the tiles to `epilogue`.
// `init(columns, matrices, k)` describes the product's own `matrices`, and those of any update.
template <typename T, typename Columns, typename Epilogue, typename Init>
Status LaunchGathered(const void* tokens, const Halves& matrices, Init init,
                      const Epilogue& epilogue, const Strips& strips, const Launcher& launcher) {
  constexpr Divided kDivided = Divided::kRows;
  const auto& p = epilogue.problem;
  Product<Math16Bit<T, kDivided>, ProductSchedule, GatheredRows, Columns, Epilogue,
          Sequels<kDivided, Columns, 1>>
      product{{}, {}, epilogue};
  product.rows.Init(tokens, p.hidden_size, p.row_slots);
  TE_RETURN_IF_ERROR(init(product.columns, matrices, p.hidden_size));
  if (const Update& update = p.update; update.rows) {
    auto& pair = product.sequels.Add(p.hidden_size, update.rank);
    TE_RETURN_IF_ERROR(pair.rows.Init(update.rows, p.groups.rows, update.rank, update.rank));
    TE_RETURN_IF_ERROR(init(pair.columns, update.matrices, update.rank));
  }
  return LaunchRaggedRows(product, p.groups, p.hidden_size, strips, UnusedRows::kSkip, launcher);
}

}  // namespace

Status Launch(const ExpertsUp& p, const Launcher& launcher) {
  using Columns = ColumnLoader<HalfMatrices<Major::MN>>;
  const Strips strips = StripsOf(p);
  const auto init = [&](Columns& columns, const Halves& matrices, int64_t k) {
    return columns.Init(matrices, p.groups.count, k, strips);
  };
  return WithElementType(p.type, [&](auto element) {
    using T = decltype(element);
    return LaunchGathered<T, Columns>(p.x, p.wi, init, UpEpilogue<T>{{p}}, strips, launcher);
  });
}

Status Launch(const ExpertsDownGrad& p, const Launcher& launcher) {
  using Columns = ColumnLoader<Matrices<Major::K>>;
  const Strips strips = Strips::Adjacent(p.expert_size);
  const Halves wo = Halves::Ungated(p.wo, p.hidden_size);
  const auto init = [&](Columns& columns, const Halves& matrices, int64_t k) {
    return columns.Init(matrices.gate, p.groups.count, k, p.expert_size);
  };
  return WithElementType(p.type, [&](auto element) {
    using T = decltype(element);
    return LaunchGathered<T, Columns>(p.dy, wo, init, DownGradEpilogue<T>{{p}}, strips, launcher);
  });
}

}  // namespace te_jax::sm90
