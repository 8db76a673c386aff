#include "cuda/sm90/experts.h"
#include "cuda/sm90/experts_epilogues.cuh"
#include "cuda/sm90/gather_loaders.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/tma_loaders.cuh"
#include "cuda/sm90/tune.h"

namespace te_jax::sm90 {
namespace {

// Multiplies each sorted row's token by its expert's weights, and hands the tiles to `Epilogue`.
template <template <typename> class Epilogue, Major kWeightsMajor, typename Problem>
Status LaunchGathered(const Problem& problem, const void* tokens, const void* weights,
                      const Strips& strips, void* scratch, int sm_margin, cudaStream_t stream) {
  return WithElementType(problem.type, [&](auto element) {
    using T = decltype(element);
    Product<T, ProductSchedule, GatheredRows, ColumnLoader<Weights<kWeightsMajor>>, Epilogue<T>>
        product{};
    product.rows.Init(tokens, problem.hidden_size, problem.row_slots);
    TE_RETURN_IF_ERROR(
        product.columns.Init(weights, problem.groups.count, problem.hidden_size, strips.columns));
    product.columns.cache_hint = Hint("TUNE_COLUMNS");
    product.epilogue.problem = problem;
    product.strips = strips;
    product.schedule = ProductSchedule::For(problem.hidden_size, strips.Tiles());
    product.schedule.band = Tune("TUNE_BAND", product.schedule.band);
    product.plan = static_cast<Plan*>(scratch);
    TE_RETURN_IF_ERROR(
        PlanProduct(problem.groups, product.schedule, UnusedRows::kSkip, product.plan, stream));
    return LaunchProduct(product, sm_margin, stream);
  });
}

}  // namespace

Status Launch(const ExpertsUp& problem, void* scratch, int sm_margin, cudaStream_t stream) {
  const Strips strips = IsGated(problem.activation) ? Strips::Gated(problem.expert_size)
                                                    : Strips::Adjacent(problem.expert_size);
  return LaunchGathered<UpEpilogue, Major::MN>(problem, problem.x, problem.wi, strips, scratch,
                                               sm_margin, stream);
}

Status Launch(const ExpertsDownGrad& problem, void* scratch, int sm_margin, cudaStream_t stream) {
  return LaunchGathered<DownGradEpilogue, Major::K>(problem, problem.dy, problem.wo,
                                                    Strips::Adjacent(problem.expert_size), scratch,
                                                    sm_margin, stream);
}

}  // namespace te_jax::sm90
