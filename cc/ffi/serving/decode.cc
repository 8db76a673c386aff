#include "cc/ffi/serving/decode.h"

#include <utility>

#include "cc/ffi/experts/decode.h"
#include "cc/ffi/gemm/decode.h"

namespace te_jax::serving {
namespace {

struct Stored {
  Buffer values;
  Buffer scales;
  Buffer bias;
};

// Matrices [groups, k, n], or with `halves` of 2, that many of them side by side.
struct Wanted {
  int64_t groups, k, n;
  ffi::DataType type;
  ffi::DataType bias_type;
  int halves = 1;
};

// `m` has its shape already.
Status DecodeFourBit(Buffer words, Buffer scales, Matrices* m) {
  if (m->k % four_bit::kGroup) return Status::InvalidArgument("4-bit weights need 32 to divide K");
  const int64_t rows = m->k / four_bit::kGroup;
  m->format = scales.element_type() == ffi::U8 ? WeightFormat::kMxfp4 : WeightFormat::kInt4;
  if (m->format == WeightFormat::kInt4) {
    TE_RETURN_IF_ERROR(DecodeDType(scales, "the scales", &m->scale_type));
    if (SizeOf(m->scale_type) != 2) return Status::InvalidArgument("INT4 needs 16-bit scales");
  }
  TE_RETURN_IF_ERROR(CheckShape(scales, "the scales", {m->groups, rows, m->n}));
  return CheckShape(words, "the weights", {m->groups, rows, m->n, four_bit::kWords});
}

Status DecodeMatrices(const Stored& stored, const Wanted& w, Matrices* m) {
  TE_RETURN_IF_ERROR(CheckCount(w.groups, "the number of groups", kMaxGroups));
  *m = {Data(stored.values), Data(stored.scales), Data(stored.bias), w.groups, w.k, w.halves * w.n,
        /*parts=*/1};
  TE_RETURN_IF_ERROR(CheckOptional(stored.bias, "the bias", w.bias_type, {w.groups, m->n}));
  if (stored.values.element_type() == ffi::U32)
    return DecodeFourBit(stored.values, stored.scales, m);
  if (stored.values.element_type() != ffi::F8E4M3FN) {
    return CheckBuffer(stored.values, "the weights", w.type, {w.groups, w.k, m->n});
  }
  m->format = WeightFormat::kFp8;
  TE_RETURN_IF_ERROR(CheckShape(stored.values, "the weights", {w.groups, m->n, Fp8Padded(w.k)}));
  return CheckBuffer(stored.scales, "the scales", ffi::F32,
                     {w.groups, w.halves * Fp8Blocks(w.n), Fp8Blocks(w.k)});
}

// All of an up product but its rows' slots and weights. `p` has its activation already.
Status DecodeUp(Buffer x, const Stored& wi, const Stored& up, Buffer act, int64_t groups,
                int32_t top_k, StreamedProduct* p) {
  TE_RETURN_IF_ERROR(DecodeDType(x, "x", &p->type));
  TE_RETURN_IF_ERROR(CheckShape(x, "x", {kAnySize, kAnySize}));
  TE_RETURN_IF_ERROR(CheckCount(top_k, "top_k", kMaxRows));
  TE_RETURN_IF_ERROR(CheckCount(Dim(x, 0), "the number of tokens", kMaxRows / top_k));
  const ffi::DataType type = x.element_type();
  TE_RETURN_IF_ERROR(CheckBuffer(act, "the activations", type, {kAnySize, kAnySize}));
  p->in = Data(x);
  p->act = Data(act);
  p->out_type = p->type;
  p->row_slots = {nullptr, top_k, int32_t(Dim(x, 0))};

  Wanted wanted{groups, Dim(x, 1), Dim(act, 1), type, type};
  Matrices(&m)[2] = p->matrices;
  if (!IsPresent(up.values)) {
    wanted.halves = p->activation.Halves();
    TE_RETURN_IF_ERROR(DecodeMatrices(wi, wanted, &m[0]));
    if (wanted.halves == 2) m[1] = m[0].Half(1), m[0] = m[0].Half(0);
    return Status::Ok();
  }
  if (p->activation.Halves() != 2) {
    return Status::InvalidArgument("a separate gate needs a gated activation");
  }
  TE_RETURN_IF_ERROR(CheckType(up.values, "the up half", wi.values.element_type()));
  TE_RETURN_IF_ERROR(CheckType(up.scales, "its scales", wi.scales.element_type()));
  TE_RETURN_IF_ERROR(DecodeMatrices(wi, wanted, &m[0]));
  return DecodeMatrices(up, wanted, &m[1]);
}

Status DecodeTiles(Buffer tiles, int64_t groups, int64_t rows, RowTile** list) {
  *list = Data<RowTile>(tiles);
  return CheckBuffer(tiles, "the tiles", ffi::S32,
                     {RowTileRoom(groups, rows), sizeof(RowTile) / sizeof(int32_t)});
}

}  // namespace

Status DecodeFourBitGemm(FourBitGemm* problem, Buffer lhs, Buffer words, Buffer scales, Buffer bias,
                         Buffer sizes, Buffer offset, Buffer thin, Buffer factor, Result out,
                         Result tiles, bool transpose_rhs) {
  StreamedProduct& p = problem->product;
  TE_RETURN_IF_ERROR(gemm::DecodeTypes(lhs, lhs, *out, &p.type, &p.out_type));
  TE_RETURN_IF_ERROR(CheckShape(lhs, "lhs", {kAnySize, kAnySize}));
  TE_RETURN_IF_ERROR(CheckShape(*out, "the result", {Dim(lhs, 0), kAnySize}));
  TE_RETURN_IF_ERROR(CheckBuffer(words, "rhs", ffi::U32, {kAnySize, kAnySize, kAnySize, kAnySize}));
  const int64_t groups = Dim(words, 0), depth = Dim(lhs, 1), width = Dim(*out, 1);
  const ffi::DataType out_type = out->element_type();
  TE_RETURN_IF_ERROR(CheckOptional(bias, "bias", out_type, {groups, width}));
  // Transposed, the bias is as long as K.
  Matrices& m = p.matrices[0];
  m = {Data(words), Data(scales), Data(bias), groups, depth, width, /*parts=*/1};
  if (transpose_rhs) std::swap(m.k, m.n);
  TE_RETURN_IF_ERROR(DecodeFourBit(words, scales, &m));
  p.in = Data(lhs);
  p.out = Data(*out);
  p.transposed = transpose_rhs;
  TE_RETURN_IF_ERROR(gemm::DecodeGroups(sizes, groups, Dim(lhs, 0), &problem->groups));
  TE_RETURN_IF_ERROR(CheckOptional(offset, "group_offset", ffi::S32, {1}));
  problem->groups.offset = Data<int32_t>(offset);
  TE_RETURN_IF_ERROR(experts::DecodeUpdate(thin, factor, lhs.element_type(), problem->groups, width,
                                           transpose_rhs, &p.update));
  return DecodeTiles(*tiles, groups, Dim(lhs, 0), &problem->tiles);
}

Status DecodeFourBitUp(FourBitGemm* problem, Buffer x, Buffer wi, Buffer wi_scales, Buffer bi,
                       Buffer up, Buffer up_scales, Buffer up_bias, Buffer sizes, Buffer slots,
                       Buffer input_weights, Buffer thin, Buffer factor, Buffer factor_up,
                       Result act, Result pre, Result tiles, std::string_view activation,
                       float alpha, float limit, float up_offset, int32_t top_k) {
  StreamedProduct& p = problem->product;
  const int64_t groups = sizes.element_count(), rows = slots.element_count();
  TE_RETURN_IF_ERROR(Activation::Find(activation, {alpha, limit, up_offset}, &p.activation));
  TE_RETURN_IF_ERROR(CheckType(wi, "wi", ffi::U32));
  TE_RETURN_IF_ERROR(
      DecodeUp(x, {wi, wi_scales, bi}, {up, up_scales, up_bias}, *act, groups, top_k, &p));
  TE_RETURN_IF_ERROR(CheckBuffer(slots, "row_slots", ffi::S32, {Dim(*act, 0)}));
  TE_RETURN_IF_ERROR(CheckOptional(input_weights, "weights", ffi::F32, {Dim(x, 0), top_k}));
  TE_RETURN_IF_ERROR(
      CheckOptional(*pre, "the pre-activations", x.element_type(), {rows, p.Halves() * p.Width()}));
  p.row_slots.slots = Data<int32_t>(slots);
  p.input_weights = Data<float>(input_weights);
  p.out = Data(*pre);
  TE_RETURN_IF_ERROR(gemm::DecodeGroups(sizes, groups, rows, &problem->groups));
  TE_RETURN_IF_ERROR(experts::DecodeUpUpdate(thin, factor, factor_up, x.element_type(),
                                             problem->groups, p.activation, p.Width(), &p.update));
  return DecodeTiles(*tiles, groups, rows, &problem->tiles);
}

Status DecodeFourBitDownGrad(FourBitGemm* problem, Buffer dy, Buffer words, Buffer scales,
                             Buffer pre, Buffer sizes, Buffer slots, Buffer weights, Buffer thin,
                             Buffer factor, Result dpre, Result weighted_act, Result parts,
                             Result tiles, std::string_view activation, float alpha, float limit,
                             float up_offset, int32_t top_k) {
  StreamedProduct& p = problem->product;
  ExpertsDownGrad& grad = p.down_grad;
  TE_RETURN_IF_ERROR(experts::DecodeDownGradButWo(&grad, dy, pre, sizes, slots, weights, thin,
                                                  factor, dpre, weighted_act, parts, activation,
                                                  alpha, limit, up_offset, top_k));
  const Groups& groups = problem->groups = grad.groups;
  p.in = grad.dy;
  p.row_slots = grad.row_slots;
  p.update = grad.update;
  p.type = p.out_type = grad.type;
  p.transposed = true;
  Matrices& m = p.matrices[0];
  m = {Data(words),      Data(scales),     /*bias=*/nullptr, groups.count,
       grad.expert_size, grad.hidden_size, /*parts=*/1};
  TE_RETURN_IF_ERROR(CheckType(words, "wo", ffi::U32));
  TE_RETURN_IF_ERROR(DecodeFourBit(words, scales, &m));
  return DecodeTiles(*tiles, groups.count, groups.rows, &problem->tiles);
}

Status DecodeFewTokens(FewTokens* problem, Buffer x, Buffer wi, Buffer wi_scales, Buffer bi,
                       Buffer up, Buffer up_scales, Buffer up_bias, Buffer wo, Buffer wo_scales,
                       Buffer bo, Result y, Result act, Result rows, Result indices, Result tiles,
                       std::string_view activation, float alpha, float limit, float up_offset,
                       int32_t top_k, int32_t all_experts) {
  StreamedProduct &first = problem->up, &second = problem->down;
  const int64_t experts = wo.dimensions().size() ? Dim(wo, 0) : 0;
  TE_RETURN_IF_ERROR(CheckCount(experts, "the number of experts", FewTokens::kMostExperts));
  TE_RETURN_IF_ERROR(CheckCount(all_experts, "all_experts", kMaxGroups));
  TE_RETURN_IF_ERROR(Activation::Find(activation, {alpha, limit, up_offset}, &first.activation));
  TE_RETURN_IF_ERROR(
      DecodeUp(x, {wi, wi_scales, bi}, {up, up_scales, up_bias}, *act, experts, top_k, &first));

  const ffi::DataType type = x.element_type();
  const int64_t slots = problem->Slots(), hidden_size = Dim(x, 1), width = Dim(*act, 1);
  TE_RETURN_IF_ERROR(CheckAtMost(slots, "the number of slots", FewTokens::kMostSlots));
  TE_RETURN_IF_ERROR(CheckAtMost(x.element_count(), "the size of x", kMaxRows));
  TE_RETURN_IF_ERROR(CheckShape(*act, "the activations", {slots, width}));
  TE_RETURN_IF_ERROR(CheckBuffer(*rows, "the rows", type, {slots, hidden_size}));
  TE_RETURN_IF_ERROR(CheckBuffer(*indices, "the indices", ffi::S32, {2, slots}));
  TE_RETURN_IF_ERROR(CheckBuffer(*y, "y", type, {Dim(x, 0), hidden_size}));
  TE_RETURN_IF_ERROR(DecodeMatrices({wo, wo_scales, bo}, {experts, width, hidden_size, type, type},
                                    &second.matrices[0]));
  second.in = first.act;
  second.out = Data(*rows);
  second.type = second.out_type = first.type;
  first.row_slots.slots = problem->row_slots = Data<int32_t>(*indices);
  problem->slot_rows = problem->row_slots + slots;
  problem->all_experts = all_experts;
  problem->y = Data(*y);
  return DecodeTiles(*tiles, experts, slots, &problem->tiles);
}

Status DecodeSlots(FewTokens* problem, Buffer expert_ids, Buffer weights, bool weight_input) {
  const RowSlots& slots = problem->up.row_slots;
  problem->expert_ids = Data<int32_t>(expert_ids);
  (weight_input ? problem->up.input_weights : problem->weights) = Data<float>(weights);
  TE_RETURN_IF_ERROR(CheckBuffer(expert_ids, "expert_ids", ffi::S32, {slots.tokens, slots.top_k}));
  return CheckBuffer(weights, "weights", ffi::F32, {slots.tokens, slots.top_k});
}

Status DecodeLogits(FewTokensRouter* router, const FewTokens& experts, Buffer x, Buffer matrix,
                    Buffer bias, Buffer logits) {
  const Route& route = router->route;
  const int64_t hidden_size = experts.up.Depth(), count = route.num_experts;
  TE_RETURN_IF_ERROR(CheckAtMost(count, "the number of experts", FewTokensRouter::kMostExperts));
  TE_RETURN_IF_ERROR(CheckAtMost(hidden_size * count, "the size of the router", kMaxRows));
  TE_RETURN_IF_ERROR(DecodeDType(x, "the router's input", &router->type));
  TE_RETURN_IF_ERROR(DecodeDType(matrix, "the router", &router->matrix_type));
  if (count % FewTokensRouter::kExpertsMultiple || route.shares != route.tokens ||
      SizeOf(router->type) != 2 || router->matrix_type == DType::kF64 ||
      (uintptr_t(Data(x)) | uintptr_t(Data(matrix))) % 16) {
    return Status::InvalidArgument(
        "the router of a few tokens needs a multiple of 4 experts, a share for each token, 16-bit "
        "tokens, a matrix of at most 32 bits, and both aligned to 16 bytes");
  }
  router->x = Data(x);
  router->matrix = Data(matrix);
  router->bias = Data<float>(bias);
  router->logits = Data<float>(logits);
  router->hidden_size = hidden_size;
  TE_RETURN_IF_ERROR(CheckShape(x, "the router's input", {route.tokens, hidden_size}));
  TE_RETURN_IF_ERROR(CheckShape(matrix, "the router", {hidden_size, experts.Experts()}));
  TE_RETURN_IF_ERROR(CheckShape(logits, "the logits", {route.tokens, experts.Experts()}));
  return CheckOptional(bias, "the router's bias", ffi::F32, {count});
}

}  // namespace te_jax::serving
