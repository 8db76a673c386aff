#include "cc/ffi/experts/decode.h"

#include "cc/ffi/gemm/decode.h"

namespace te_jax::experts {
namespace {

// The operands and the attribute that say how rows are sorted.
struct Sorted {
  Buffer sizes;
  Buffer slots;
  int32_t top_k;

  int64_t experts() const { return sizes.element_count(); }
  int64_t rows() const { return slots.element_count(); }

  Status Decode(int64_t tokens, Groups* groups, RowSlots* row_slots) const {
    TE_RETURN_IF_ERROR(CheckBuffer(slots, "row_slots", ffi::S32, {kAnySize}));
    TE_RETURN_IF_ERROR(CheckCount(top_k, "top_k", kMaxRows));
    TE_RETURN_IF_ERROR(CheckAtMost(tokens, "the number of tokens", kMaxRows / top_k));
    *row_slots = {Data<int32_t>(slots), top_k, int32_t(tokens)};
    return gemm::DecodeGroups(sizes, experts(), rows(), groups);
  }
};

// Reads H from the left operand [., H], and F from the activations [R, F].
template <typename Problem>
Status DecodeSizes(Buffer lhs, Buffer act, const Sorted& sorted, Problem* problem) {
  TE_RETURN_IF_ERROR(CheckShape(lhs, "the tokens", {kAnySize, kAnySize}));
  TE_RETURN_IF_ERROR(
      CheckBuffer(act, "the activations", lhs.element_type(), {sorted.rows(), kAnySize}));
  problem->hidden_size = Dim(lhs, 1);
  problem->expert_size = Dim(act, 1);
  return Status::Ok();
}

// Finds the halves in `first` alone, or in `first` and `up`. A half is made of runs of `run`
// elements, and `check(buffer, count)` checks a buffer that should hold `count` halves.
template <typename Check>
Status DecodeHalves(Buffer first, Buffer up, const Activation& activation, int64_t run, Check check,
                    Halves* halves) {
  const int count = activation.Halves();
  if (!IsPresent(up)) {
    TE_RETURN_IF_ERROR(check(first, count));
    *halves = count == 2 ? Halves::Joined(Data(first), run, ffi::ByteWidth(first.element_type()))
                         : Halves::Ungated(Data(first), run);
    return Status::Ok();
  }
  if (count != 2) return Status::InvalidArgument("a separate gate needs a gated activation");
  *halves = Halves::Separate(Data(first), Data(up), run);
  TE_RETURN_IF_ERROR(check(first, 1));
  return check(up, 1);
}

// All but the matrices.
Status DecodeThin(Buffer thin, ffi::DataType type, const Groups& groups, Update* update) {
  TE_RETURN_IF_ERROR(CheckBuffer(thin, "LoRA's rows", type, {groups.rows, kAnySize}));
  update->rows = Data(thin);
  update->rank = Dim(thin, 1);
  return Status::Ok();
}

// What follows the product in an up stage. `type` is that of the biases and the pre-activations.
Status DecodeUpEpilogue(Buffer bi, Buffer bi_up, Buffer input_weights, Buffer act, Buffer pre,
                        ffi::DataType type, ExpertsUp* up) {
  if (IsPresent(bi) || IsPresent(bi_up)) {
    const auto check = [&](Buffer bias, int halves) {
      return CheckBuffer(bias, "bi", type, {up->groups.count, halves * up->expert_size});
    };
    TE_RETURN_IF_ERROR(DecodeHalves(bi, bi_up, up->activation, up->expert_size, check, &up->bi));
  }
  TE_RETURN_IF_ERROR(
      CheckOptional(pre, "the pre-activations", type, {up->groups.rows, WidthOf(*up)}));
  up->input_weights = Data<float>(input_weights);
  up->act = Data(act);
  up->pre = Data(pre);
  return CheckOptional(input_weights, "weights", ffi::F32,
                       {up->row_slots.tokens, up->row_slots.top_k});
}

// The tokens that a stage on sorted rows has. Its slots serve only to find the `weights`.
Status DecodeSortedTokens(const Sorted& sorted, Buffer weights, Groups* groups,
                          RowSlots* row_slots) {
  TE_RETURN_IF_ERROR(CheckOptional(weights, "weights", ffi::F32, {kAnySize, sorted.top_k}));
  return sorted.Decode(IsPresent(weights) ? Dim(weights, 0) : 1, groups, row_slots);
}

// What follows the product in a down gradient.
Status DecodeDownGradEpilogue(Buffer pre, Buffer weights, Buffer dpre, Buffer weighted_act,
                              Buffer parts, ExpertsDownGrad* problem) {
  TE_RETURN_IF_ERROR(DecodeDType(weighted_act, "the activations", &problem->type));
  const ffi::DataType type = weighted_act.element_type();
  const int64_t rows = problem->groups.rows, width = WidthOf(*problem);
  const int64_t num_parts = CeilDiv<int64_t>(problem->expert_size, kColumnsPerPart);
  TE_RETURN_IF_ERROR(CheckBuffer(pre, "the pre-activations", type, {rows, width}));
  TE_RETURN_IF_ERROR(CheckBuffer(dpre, "their gradient", type, {rows, width}));
  TE_RETURN_IF_ERROR(CheckBuffer(parts, "the partial sums", ffi::F32, {num_parts, rows}));
  problem->pre = Data(pre);
  problem->weights = Data<float>(weights);
  problem->dpre = Data(dpre);
  problem->weighted_act = Data(weighted_act);
  problem->dweight_parts = Data<float>(parts);
  return CheckOptional(weights, "weights", ffi::F32,
                       {problem->row_slots.tokens, problem->row_slots.top_k});
}

}  // namespace

Status DecodeUpdate(Buffer thin, Buffer factor, ffi::DataType type, const Groups& groups, int64_t n,
                    bool is_transposed, Update* update) {
  if (!IsPresent(thin)) return Status::Ok();
  TE_RETURN_IF_ERROR(DecodeThin(thin, type, groups, update));
  const int64_t rows = is_transposed ? n : update->rank, columns = is_transposed ? update->rank : n;
  update->matrices = Halves::Ungated(Data(factor), columns);
  return CheckBuffer(factor, "LoRA's factor", type, {groups.count, rows, columns});
}

Status DecodeUpUpdate(Buffer thin, Buffer factor, Buffer factor_up, ffi::DataType type,
                      const Groups& groups, const Activation& activation, int64_t size,
                      Update* update) {
  if (!IsPresent(thin)) return Status::Ok();
  TE_RETURN_IF_ERROR(DecodeThin(thin, type, groups, update));
  const auto check = [&](Buffer matrices, int halves) {
    return CheckBuffer(matrices, "LoRA's factor", type,
                       {groups.count, update->rank, halves * size});
  };
  return DecodeHalves(factor, factor_up, activation, size, check, &update->matrices);
}

Status DecodeUp(ExpertsUp* problem, Buffer x, Buffer wi, Buffer wi_up, Buffer bi, Buffer bi_up,
                Buffer sizes, Buffer slots, Buffer input_weights, Buffer thin, Buffer factor,
                Buffer factor_up, Result act, Result pre, std::string_view activation, float alpha,
                float limit, float up_bias, int32_t top_k) {
  const Sorted sorted{sizes, slots, top_k};
  TE_RETURN_IF_ERROR(Activation::Find(activation, {alpha, limit, up_bias}, &problem->activation));
  TE_RETURN_IF_ERROR(DecodeSizes(x, *act, sorted, problem));
  TE_RETURN_IF_ERROR(sorted.Decode(Dim(x, 0), &problem->groups, &problem->row_slots));
  TE_RETURN_IF_ERROR(DecodeDType(x, "x", &problem->type));
  const int64_t size = problem->expert_size;
  const auto check = [&](Buffer matrices, int halves) {
    return CheckBuffer(matrices, "wi", x.element_type(),
                       {sorted.experts(), problem->hidden_size, halves * size});
  };
  TE_RETURN_IF_ERROR(DecodeHalves(wi, wi_up, problem->activation, size, check, &problem->wi));
  problem->x = Data(x);
  TE_RETURN_IF_ERROR(DecodeUpUpdate(thin, factor, factor_up, x.element_type(), problem->groups,
                                    problem->activation, size, &problem->update));
  return DecodeUpEpilogue(bi, bi_up, input_weights, *act, *pre, x.element_type(), problem);
}

Status DecodeFp8Up(Fp8ExpertsUp* problem, Buffer rows, Buffer row_scales, Buffer wi,
                   Buffer wi_scales, Buffer wi_up, Buffer wi_up_scales, Buffer bi, Buffer bi_up,
                   Buffer sizes, Buffer slots, Buffer input_weights, Result act, Result act_scales,
                   Result pre, std::string_view activation, float alpha, float limit, float up_bias,
                   int32_t top_k) {
  ExpertsUp& up = problem->up;
  const Sorted sorted{sizes, slots, top_k};
  TE_RETURN_IF_ERROR(Activation::Find(activation, {alpha, limit, up_bias}, &up.activation));
  TE_RETURN_IF_ERROR(DecodeSizes(rows, *act, sorted, &up));
  TE_RETURN_IF_ERROR(DecodeSortedTokens(sorted, input_weights, &up.groups, &up.row_slots));
  TE_RETURN_IF_ERROR(DecodeDType(*pre, "the pre-activations", &up.type));
  TE_RETURN_IF_ERROR(gemm::CheckFp8Rows(rows, row_scales, sorted.rows(), up.hidden_size));
  const int64_t size = up.expert_size, blocks = Fp8Blocks(size), steps = Fp8Blocks(up.hidden_size);
  const auto check_values = [&](Buffer values, int halves) {
    return CheckBuffer(values, "wi", ffi::F8E4M3FN,
                       {sorted.experts(), halves * size, up.hidden_size});
  };
  const auto check_scales = [&](Buffer scales, int halves) {
    return CheckBuffer(scales, "wi's scales", ffi::F32, {sorted.experts(), halves * blocks, steps});
  };
  TE_RETURN_IF_ERROR(
      DecodeHalves(wi, wi_up, up.activation, size * up.hidden_size, check_values, &up.wi));
  TE_RETURN_IF_ERROR(DecodeHalves(wi_scales, wi_up_scales, up.activation, blocks * steps,
                                  check_scales, &problem->scales.matrices));
  TE_RETURN_IF_ERROR(
      CheckBuffer(*act_scales, "the activations' scales", ffi::F32, {blocks, sorted.rows()}));
  up.x = Data(rows);
  problem->scales.rows = Data<float>(row_scales);
  problem->act_scales = Data<float>(*act_scales);
  return DecodeUpEpilogue(bi, bi_up, input_weights, *act, *pre, pre->element_type(), &up);
}

Status DecodeDown(ExpertsProduct* problem, Buffer act, Buffer wo, Buffer bo, Buffer sizes,
                  Buffer thin, Buffer factor, Result out) {
  GroupedGemm& product = problem->product;
  TE_RETURN_IF_ERROR(gemm::DecodeTypes(act, wo, *out, &product.in_type, &product.out_type));
  TE_RETURN_IF_ERROR(CheckShape(wo, "wo", {kAnySize, kAnySize, kAnySize}));
  const int64_t experts = Dim(wo, 0);
  product.k = Dim(wo, 1);
  product.n = Dim(wo, 2);
  TE_RETURN_IF_ERROR(CheckShape(act, "the activations", {kAnySize, product.k}));
  TE_RETURN_IF_ERROR(CheckShape(*out, "the result", {Dim(act, 0), product.n}));
  TE_RETURN_IF_ERROR(CheckOptional(bo, "bo", out->element_type(), {experts, product.n}));
  product.lhs = Data(act);
  product.rhs = Data(wo);
  product.bias = Data(bo);
  product.out = Data(*out);
  TE_RETURN_IF_ERROR(gemm::DecodeGroups(sizes, experts, Dim(act, 0), &product.groups));
  return DecodeUpdate(thin, factor, act.element_type(), product.groups, product.n,
                      /*is_transposed=*/false, &problem->update);
}

Status DecodeDownGradButWo(ExpertsDownGrad* problem, Buffer dy, Buffer pre, Buffer sizes,
                           Buffer slots, Buffer weights, Buffer thin, Buffer factor, Result dpre,
                           Result weighted_act, Result parts, std::string_view activation,
                           float alpha, float limit, float up_bias, int32_t top_k) {
  const Sorted sorted{sizes, slots, top_k};
  TE_RETURN_IF_ERROR(Activation::Find(activation, {alpha, limit, up_bias}, &problem->activation));
  TE_RETURN_IF_ERROR(DecodeSizes(dy, *weighted_act, sorted, problem));
  TE_RETURN_IF_ERROR(sorted.Decode(Dim(dy, 0), &problem->groups, &problem->row_slots));
  problem->dy = Data(dy);
  TE_RETURN_IF_ERROR(DecodeUpdate(thin, factor, dy.element_type(), problem->groups,
                                  problem->expert_size, /*is_transposed=*/true, &problem->update));
  return DecodeDownGradEpilogue(pre, weights, *dpre, *weighted_act, *parts, problem);
}

Status DecodeDownGrad(ExpertsDownGrad* problem, Buffer dy, Buffer wo, Buffer pre, Buffer sizes,
                      Buffer slots, Buffer weights, Buffer thin, Buffer factor, Result dpre,
                      Result weighted_act, Result parts, std::string_view activation, float alpha,
                      float limit, float up_bias, int32_t top_k) {
  TE_RETURN_IF_ERROR(DecodeDownGradButWo(problem, dy, pre, sizes, slots, weights, thin, factor,
                                         dpre, weighted_act, parts, activation, alpha, limit,
                                         up_bias, top_k));
  problem->wo = Data(wo);
  return CheckBuffer(wo, "wo", dy.element_type(),
                     {problem->groups.count, problem->expert_size, problem->hidden_size});
}

Status DecodeFp8DownGrad(Fp8ExpertsDownGrad* problem, Buffer rows, Buffer row_scales, Buffer wo,
                         Buffer wo_scales, Buffer pre, Buffer sizes, Buffer slots, Buffer weights,
                         Result dpre, Result weighted_act, Result parts, Result dpre_values,
                         Result dpre_scales, std::string_view activation, float alpha, float limit,
                         float up_bias, int32_t top_k) {
  ExpertsDownGrad& p = problem->down_grad;
  const Sorted sorted{sizes, slots, top_k};
  TE_RETURN_IF_ERROR(Activation::Find(activation, {alpha, limit, up_bias}, &p.activation));
  TE_RETURN_IF_ERROR(CheckShape(rows, "the rows", {kAnySize, kAnySize}));
  TE_RETURN_IF_ERROR(CheckShape(*weighted_act, "the activations", {sorted.rows(), kAnySize}));
  p.hidden_size = Dim(rows, 1);
  p.expert_size = Dim(*weighted_act, 1);
  TE_RETURN_IF_ERROR(DecodeSortedTokens(sorted, weights, &p.groups, &p.row_slots));
  TE_RETURN_IF_ERROR(gemm::CheckFp8Rows(rows, row_scales, sorted.rows(), p.hidden_size));
  const int64_t blocks = Fp8Blocks(p.expert_size), steps = Fp8Blocks(p.hidden_size);
  const int halves = p.activation.Halves();
  TE_RETURN_IF_ERROR(
      CheckBuffer(wo, "wo", ffi::F8E4M3FN, {sorted.experts(), p.expert_size, p.hidden_size}));
  TE_RETURN_IF_ERROR(
      CheckBuffer(wo_scales, "wo's scales", ffi::F32, {sorted.experts(), blocks, steps}));
  TE_RETURN_IF_ERROR(gemm::CheckFp8Rows(*dpre_values, *dpre_scales, sorted.rows(),
                                        halves * Fp8PaddedPart(p.expert_size, halves)));
  p.dy = Data(rows);
  p.wo = Data(wo);
  problem->scales = {Data<float>(row_scales), Halves::Ungated(Data(wo_scales), blocks * steps)};
  problem->dpre_values = Data<uint8_t>(*dpre_values);
  problem->dpre_scales = Data<float>(*dpre_scales);
  return DecodeDownGradEpilogue(pre, weights, *dpre, *weighted_act, *parts, &p);
}

Status DecodeInputGrad(ExpertsProduct* problem, Buffer dpre, Buffer gate, Buffer up, Buffer sizes,
                       Buffer thin, Buffer factor, Result out) {
  GroupedGemm& product = problem->product;
  TE_RETURN_IF_ERROR(gemm::DecodeTypes(dpre, gate, *out, &product.in_type, &product.out_type));
  TE_RETURN_IF_ERROR(CheckShape(gate, "the gate", {kAnySize, kAnySize, kAnySize}));
  const int64_t experts = Dim(gate, 0), hidden_size = Dim(gate, 1), size = Dim(gate, 2);
  TE_RETURN_IF_ERROR(
      CheckOptional(up, "the up half", gate.element_type(), {experts, hidden_size, size}));
  TE_RETURN_IF_ERROR(CheckShape(dpre, "the pre-activations' gradient",
                                {kAnySize, (IsPresent(up) ? 2 : 1) * size}));
  TE_RETURN_IF_ERROR(CheckShape(*out, "the result", {Dim(dpre, 0), hidden_size}));
  product.lhs = Data(dpre);
  product.rhs = Data(gate);
  product.out = Data(*out);
  product.k = size;
  product.n = hidden_size;
  product.transpose_rhs = true;
  problem->up = Data(up);
  TE_RETURN_IF_ERROR(gemm::DecodeGroups(sizes, experts, Dim(dpre, 0), &product.groups));
  return DecodeUpdate(thin, factor, gate.element_type(), product.groups, hidden_size,
                      /*is_transposed=*/true, &problem->update);
}

Status DecodeWeightGrad(ExpertsWeightGrad* problem, Buffer lhs, Buffer rhs, Buffer sizes,
                        Buffer slots, Buffer initial, Buffer initial_up, Result out, Result out_up,
                        bool gather_lhs, int32_t top_k) {
  GroupedWeightGrad& product = problem->product;
  const Sorted sorted{sizes, slots, top_k};
  TE_RETURN_IF_ERROR(gemm::DecodeTypes(lhs, rhs, *out, &product.in_type, &product.out_type));
  TE_RETURN_IF_ERROR(CheckShape(lhs, "lhs", {gather_lhs ? kAnySize : sorted.rows(), kAnySize}));
  TE_RETURN_IF_ERROR(CheckShape(rhs, "rhs", {gather_lhs ? sorted.rows() : kAnySize, kAnySize}));
  product.k = Dim(lhs, 1);
  product.n = Dim(rhs, 1) / (IsPresent(*out_up) ? 2 : 1);
  TE_RETURN_IF_ERROR(CheckShape(*out, "the result", {sorted.experts(), product.k, product.n}));
  TE_RETURN_IF_ERROR(CheckAliased(initial, "initial", *out));
  TE_RETURN_IF_ERROR(CheckAliased(initial_up, "initial_up", *out_up));
  if (IsPresent(*out_up)) {
    if (!gather_lhs) return Status::InvalidArgument("a second result needs gather_lhs");
    if (IsPresent(initial) != IsPresent(initial_up)) {
      return Status::InvalidArgument("initial and initial_up must both be given, or neither");
    }
    TE_RETURN_IF_ERROR(CheckShape(rhs, "rhs", {sorted.rows(), 2 * product.n}));
    TE_RETURN_IF_ERROR(CheckBuffer(*out_up, "the second result", out->element_type(),
                                   {sorted.experts(), product.k, product.n}));
  }
  product.lhs = Data(lhs);
  product.rhs = Data(rhs);
  product.out = Data(*out);
  product.accumulate = IsPresent(initial);
  problem->gather_lhs = gather_lhs;
  problem->out_up = Data(*out_up);
  return sorted.Decode(Dim(gather_lhs ? lhs : rhs, 0), &product.groups, &problem->row_slots);
}

}  // namespace te_jax::experts
