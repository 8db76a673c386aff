#include "cuda/sm90/down_grad_epilogue.cuh"
#include "cuda/sm90/experts.h"
#include "cuda/sm90/gather_loaders.cuh"
#include "cuda/sm90/math_16bit.cuh"
#include "cuda/sm90/ragged_rows.cuh"
#include "cuda/sm90/tma_loaders.cuh"
#include "cuda/sm90/up_epilogue.cuh"

namespace te_jax::sm90 {
namespace {

// Multiplies each sorted row's token by its expert's weights, and hands the tiles to `epilogue`.
template <typename T, Major kWeightsMajor, typename Epilogue>
Status LaunchGathered(const Epilogue& epilogue, const void* tokens, const void* weights,
                      const Strips& strips, const Launcher& launcher) {
  const auto& problem = epilogue.problem;
  Product<Math16Bit<T, Split::kRows>, ProductSchedule, GatheredRows,
          ColumnLoader<Weights<kWeightsMajor>>, Epilogue>
      product{};
  product.rows.Init(tokens, problem.hidden_size, problem.row_slots);
  product.epilogue = epilogue;
  return LaunchRaggedRows(product, problem.groups, weights, problem.hidden_size, strips,
                          UnusedRows::kSkip, launcher);
}

}  // namespace

Status Launch(const ExpertsUp& problem, void* scratch, int sm_margin, cudaStream_t stream) {
  return WithElementType(problem.type, [&](auto element) {
    using T = decltype(element);
    return LaunchGathered<T, Major::MN>(UpEpilogue<T>{problem}, problem.x, problem.wi,
                                        StripsOf(problem), {scratch, sm_margin, stream});
  });
}

Status Launch(const ExpertsDownGrad& problem, void* scratch, int sm_margin, cudaStream_t stream) {
  return WithElementType(problem.type, [&](auto element) {
    using T = decltype(element);
    return LaunchGathered<T, Major::K>(DownGradEpilogue<T>{problem}, problem.dy, problem.wo,
                                       Strips::Adjacent(problem.expert_size),
                                       {scratch, sm_margin, stream});
  });
}

}  // namespace te_jax::sm90
