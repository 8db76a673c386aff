#include "cc/ffi/router/decode.h"

#include "cc/base/groups.h"
#include "cc/base/scores.h"
#include "cc/ffi/permute/decode.h"

namespace te_jax::router {
namespace {

Status CheckGroups(const Route& route) {
  TE_RETURN_IF_ERROR(CheckCount(route.num_groups, "num_groups", route.num_experts));
  TE_RETURN_IF_ERROR(CheckCount(route.top_groups, "top_groups", route.num_groups));
  if (route.num_experts % route.num_groups != 0) {
    return Status::InvalidArgument("num_groups must divide the number of experts");
  }
  const int32_t group_size = route.num_experts / route.num_groups;
  if (route.top_groups < route.num_groups) {
    TE_RETURN_IF_ERROR(CheckCount(route.top_per_group, "top_per_group", group_size));
  }
  return CheckAtMost(route.top_k, "top_k", route.top_groups * group_size);
}

}  // namespace

Status DecodeRoute(Route* route, Buffer logits, Buffer bias, Buffer mask, Result expert_ids,
                   Result weights, Result counts, Result probabilities, Result squared_lse,
                   Result scratch, std::string_view score, bool normalize, float scale,
                   int32_t num_groups, int32_t top_groups, int32_t top_per_group) {
  TE_RETURN_IF_ERROR(permute::CheckSlotTable(*expert_ids, "expert_ids"));
  TE_RETURN_IF_ERROR(CheckBuffer(*counts, "counts", ffi::S32, {kAnySize, kAnySize}));
  const int64_t tokens = Dim(*expert_ids, 0), top_k = Dim(*expert_ids, 1);
  const int64_t shares = Dim(*counts, 0), experts = Dim(*counts, 1);
  TE_RETURN_IF_ERROR(CheckCount(shares, "the number of shares", permute::kMaxShares));
  TE_RETURN_IF_ERROR(CheckCount(experts, "the number of experts", kMaxGroups));
  TE_RETURN_IF_ERROR(CheckBuffer(logits, "logits", ffi::F32, {tokens, experts}));
  TE_RETURN_IF_ERROR(CheckOptional(bias, "bias", ffi::F32, {experts}));
  TE_RETURN_IF_ERROR(CheckOptional(mask, "mask", ffi::PRED, {tokens}));
  TE_RETURN_IF_ERROR(CheckBuffer(*weights, "weights", ffi::F32, {tokens, top_k}));
  TE_RETURN_IF_ERROR(CheckBuffer(*probabilities, "probabilities", ffi::F32, {shares, experts}));
  TE_RETURN_IF_ERROR(CheckBuffer(*squared_lse, "squared_lse", ffi::F32, {shares}));
  TE_RETURN_IF_ERROR(
      CheckBuffer(*scratch, "scratch", ffi::U32, {shares, kRouteScratchRows, experts}));
  route->logits = Data<float>(logits);
  route->bias = Data<float>(bias);
  route->mask = Data<bool>(mask);
  route->expert_ids = Data<int32_t>(*expert_ids);
  route->weights = Data<float>(*weights);
  route->counts = Data<int32_t>(*counts);
  route->probabilities = Data<float>(*probabilities);
  route->squared_lse = Data<float>(*squared_lse);
  route->scratch = Data<uint32_t>(*scratch);
  route->tokens = tokens;
  route->num_experts = experts;
  route->top_k = top_k;
  route->shares = shares;
  route->num_groups = num_groups;
  route->top_groups = top_groups;
  route->top_per_group = top_per_group;
  route->scale = scale;
  route->normalize = normalize;
  TE_RETURN_IF_ERROR(Scores::Find(score, "score", &route->score));
  return CheckGroups(*route);
}

}  // namespace te_jax::router
