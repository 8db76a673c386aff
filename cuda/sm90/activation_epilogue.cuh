#pragma once

#include "cc/base/activations.h"
#include "cuda/sm90/pipeline.cuh"

namespace te_jax::sm90 {

// An epilogue that leaves all of its work to the epilogue's warps, with a loop for each activation:
// `Derived::DrainAs<Function, kWarps>`, where Function is a row of `Activations`.
template <typename Derived, typename Problem>
struct ActivationEpilogue {
  Problem problem;

  template <typename Sums>
  __device__ bool Finish(const Share&, int, Sums&) const {
    return true;
  }

  template <int kWarps, typename Receiver>
  __device__ __forceinline__ void Drain(const Share& share, int warp, Receiver& receiver) const {
    static_assert(Receiver::G::kStrips * kBlockSize == kWarpSize * kVectorSize,
                  "a lane takes one vector of a row");
    const Derived& derived = static_cast<const Derived&>(*this);
    Activations::With(problem.activation.row, [&](auto function) TE_INLINE {
      derived.template DrainAs<decltype(function), kWarps>(share, warp, receiver);
    });
  }
};

}  // namespace te_jax::sm90
