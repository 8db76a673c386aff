#include "cc/ffi/permute/decode.h"

#include "cc/base/groups.h"

namespace te_jax::permute {
namespace {

Status CheckSlots(int64_t tokens, int64_t top_k) {
  TE_RETURN_IF_ERROR(CheckCount(top_k, "top_k", kMaxTopK));
  return CheckAtMost(tokens, "the number of tokens", kMaxRows / top_k);
}

// Checks a floating-point matrix and reads its type.
Status DecodeMatrix(const Buffer& matrix, const char* name, DType* type) {
  TE_RETURN_IF_ERROR(CheckShape(matrix, name, {kAnySize, kAnySize}));
  TE_RETURN_IF_ERROR(CheckAtMost(Dim(matrix, 0), "the number of rows", kMaxRows));
  return DecodeDType(matrix, name, type);
}

ffi::DataType WeightType(DType type) { return type == DType::kF64 ? ffi::F64 : ffi::F32; }

}  // namespace

Status CheckSlotTable(const Buffer& table, const char* name) {
  TE_RETURN_IF_ERROR(CheckBuffer(table, name, ffi::S32, {kAnySize, kAnySize}));
  return CheckSlots(Dim(table, 0), Dim(table, 1));
}

Status DecodeSortSlots(SortSlots* sort, Buffer expert_ids, Result group_sizes, Result row_slots,
                       Result slot_rows, Result histograms) {
  TE_RETURN_IF_ERROR(CheckSlotTable(expert_ids, "expert_ids"));
  TE_RETURN_IF_ERROR(CheckBuffer(*group_sizes, "group_sizes", ffi::S32, {kAnySize}));
  const int64_t tokens = Dim(expert_ids, 0), top_k = Dim(expert_ids, 1);
  const int64_t experts = Dim(*group_sizes, 0);
  TE_RETURN_IF_ERROR(CheckCount(experts, "the number of experts", kMaxGroups));
  TE_RETURN_IF_ERROR(CheckBuffer(*row_slots, "row_slots", ffi::S32, {tokens * top_k}));
  TE_RETURN_IF_ERROR(CheckBuffer(*slot_rows, "slot_rows", ffi::S32, {tokens, top_k}));
  TE_RETURN_IF_ERROR(CheckBuffer(*histograms, "histograms", ffi::S32, {kAnySize, experts + 1}));
  TE_RETURN_IF_ERROR(CheckCount(Dim(*histograms, 0), "the number of histograms", kMaxShares));
  sort->expert_ids = Data<int32_t>(expert_ids);
  sort->group_sizes = Data<int32_t>(*group_sizes);
  sort->row_slots = Data<int32_t>(*row_slots);
  sort->slot_rows = Data<int32_t>(*slot_rows);
  sort->histograms = Data<int32_t>(*histograms);
  sort->slots = tokens * top_k;
  sort->num_experts = experts;
  sort->blocks = Dim(*histograms, 0);
  return Status::Ok();
}

Status DecodeGatherRows(GatherRows* gather, Buffer x, Buffer weights, Buffer row_slots, Result out,
                        int32_t top_k) {
  TE_RETURN_IF_ERROR(DecodeMatrix(*out, "out", &gather->type));
  const int64_t rows = Dim(*out, 0), width = Dim(*out, 1);
  TE_RETURN_IF_ERROR(CheckBuffer(x, "x", out->element_type(), {kAnySize, width}));
  const int64_t tokens = Dim(x, 0);
  TE_RETURN_IF_ERROR(CheckSlots(tokens, top_k));
  TE_RETURN_IF_ERROR(CheckOptional(weights, "weights", WeightType(gather->type), {tokens, top_k}));
  TE_RETURN_IF_ERROR(CheckBuffer(row_slots, "row_slots", ffi::S32, {rows}));
  gather->in = Data(x);
  gather->weights = Data(weights);
  gather->row_slots = Data<int32_t>(row_slots);
  gather->out = Data(*out);
  gather->rows = rows;
  gather->tokens = tokens;
  gather->top_k = top_k;
  gather->width = width;
  return Status::Ok();
}

Status DecodeSumSlots(SumSlots* sum, Buffer rows, Buffer weights, Buffer slot_rows, Buffer initial,
                      Result out) {
  TE_RETURN_IF_ERROR(DecodeMatrix(rows, "rows", &sum->type));
  TE_RETURN_IF_ERROR(CheckSlotTable(slot_rows, "slot_rows"));
  const int64_t tokens = Dim(slot_rows, 0), top_k = Dim(slot_rows, 1), width = Dim(rows, 1);
  TE_RETURN_IF_ERROR(CheckOptional(weights, "weights", WeightType(sum->type), {tokens, top_k}));
  TE_RETURN_IF_ERROR(CheckOptional(initial, "initial", rows.element_type(), {tokens, width}));
  TE_RETURN_IF_ERROR(CheckBuffer(*out, "out", rows.element_type(), {tokens, width}));
  sum->in = Data(rows);
  sum->weights = Data(weights);
  sum->slot_rows = Data<int32_t>(slot_rows);
  sum->initial = Data(initial);
  sum->out = Data(*out);
  sum->rows = Dim(rows, 0);
  sum->tokens = tokens;
  sum->top_k = top_k;
  sum->width = width;
  return Status::Ok();
}

Status DecodeSlotDots(SlotDots* dots, Buffer rows, Buffer x, Buffer slot_rows, Result out) {
  TE_RETURN_IF_ERROR(DecodeMatrix(rows, "rows", &dots->type));
  TE_RETURN_IF_ERROR(CheckSlotTable(slot_rows, "slot_rows"));
  const int64_t tokens = Dim(slot_rows, 0), top_k = Dim(slot_rows, 1), width = Dim(rows, 1);
  TE_RETURN_IF_ERROR(CheckBuffer(x, "x", rows.element_type(), {tokens, width}));
  TE_RETURN_IF_ERROR(CheckBuffer(*out, "out", WeightType(dots->type), {tokens, top_k}));
  dots->sorted = Data(rows);
  dots->x = Data(x);
  dots->slot_rows = Data<int32_t>(slot_rows);
  dots->out = Data(*out);
  dots->rows = Dim(rows, 0);
  dots->tokens = tokens;
  dots->top_k = top_k;
  dots->width = width;
  return Status::Ok();
}

}  // namespace te_jax::permute
