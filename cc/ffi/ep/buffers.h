#pragma once

#include <cstdint>

#include "cc/base/ep.h"
#include "cc/base/status.h"
#include "cc/ffi/routing/buffers.h"

// The signatures of the te_ep_* targets, which are the same on every platform, and their checks.
namespace te_jax::ep {

using routing::Buffer;
using routing::Result;

// Unpacking is the layer's sum over slots, under a target name of its own.
using routing::BindSumSlots;
using routing::DecodeSumSlots;

inline auto BindCount() {
  return ffi::Ffi::Bind().Arg<Buffer>().Ret<Buffer>().Attr<int32_t>("experts_per_rank");
}

Status DecodeCount(Count* count, Buffer expert_ids, Result loads, int32_t experts_per_rank);

inline auto BindPlan() {
  return routing::BindThreeOperands()
      .Ret<Buffer>()
      .Attr<int32_t>("experts_per_rank")
      .Attr<int32_t>("capacity")
      .Attr<bool>("strided");
}

// `out` holds the Plan's results one after another, in the order of its fields. XLA would give each
// result of a tuple an empty call of its own on the collective stream.
Status DecodePlan(Plan* plan, Buffer expert_ids, Buffer loads, Buffer rank, Result out,
                  int32_t experts_per_rank, int32_t capacity, bool strided);

inline auto BindPack() { return routing::BindThreeOperands().Arg<Buffer>().Ret<Buffer>(); }

// `sources` and `into` have no elements if they are absent. `into` must alias `out`.
Status DecodePack(Pack* pack, Buffer in, Buffer sources, Buffer targets, Buffer into, Result out);

}  // namespace te_jax::ep
