#pragma once

#include <type_traits>
#include <utility>

#include "cuda/schedule/schedule.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

// What each policy of a product must provide. No product is launched without these assertions.
namespace te_jax::sm90 {
namespace contract {

// `kValid<Use, T...>` is whether `Use<T...>` names a type.
template <typename Void, template <typename...> class Use, typename... T>
struct Valid : std::false_type {};
template <template <typename...> class Use, typename... T>
struct Valid<std::void_t<Use<T...>>, Use, T...> : std::true_type {};
template <template <typename...> class Use, typename... T>
inline constexpr bool kValid = Valid<void, Use, T...>::value;

template <typename Actual, typename Wanted>
using Is = std::enable_if_t<std::is_same_v<std::decay_t<Actual>, Wanted>>;

// Stand-ins for arguments. The kernel's parameter is constant, so its policies are too.
template <typename T>
const T& Given();
template <typename T>
T& Mutable();
struct AnyFill {
  template <typename Copy>
  __device__ void operator()(Copy copy) const;
};

// A schedule turns work items into tiles.
//
//   kRaggedReduction     whether the groups divide the reduction, and not the result's rows
//   TileOf(span, index)  the tile of the span's item `index`. Its rows must not be empty.
template <typename S>
using Schedule = std::void_t<Is<decltype(S::kRaggedReduction), bool>,
                             Is<decltype(Given<S>().TileOf(Given<Span>(), 0)), Tile>>;

// A loader fills its operand's blocks of each stage, swizzled. Past the end of the reduction it
// must give zeros; what it gives outside the result is never stored.
//
//   kMajor    which axis is contiguous in shared memory
//   kGathers  whether warps copy it, or TMA does
template <typename L>
using Loader = std::void_t<Is<decltype(L::kMajor), Major>, Is<decltype(L::kGathers), bool>>;

//   Gather(share, first_column, warp, fill)  calls `fill(copy)` once for each step of the share,
//   and
//                                            that calls `copy(blocks)` when the stage is free
template <typename L>
using GatherLoader = decltype(Given<L>().Gather(Given<Share>(), 0, 0, AnyFill()));

// One thread drives a TMA loader. That of the columns also takes kDivided and the strips.
//
//   Prefetch()                       asks for its descriptors
//   Load(share, step, blocks, full)  starts one step on its way
//   Bytes(share)                     exactly what then arrives in each block, the other block's
//                                    multicasts included. Any other number hangs the kernel.
template <typename L>
using TmaRowLoader =
    std::void_t<decltype(Given<L>().Prefetch()), Is<decltype(L::Bytes(Given<Share>())), int>,
                decltype(Given<L>().Load(Given<Share>(), 0, Mutable<Block*>(),
                                         Mutable<Barrier>()))>;

template <typename L, typename M>
using TmaColumnLoader =
    std::void_t<decltype(Given<L>().Prefetch()),
                Is<decltype(L::template Bytes<M::kDivided>(Given<Share>(), Given<Strips>())), int>,
                decltype(Given<L>().template Load<M::kDivided>(
                    Given<Share>(), Given<Strips>(), 0, Mutable<Block*>(), Mutable<Barrier>()))>;

// The math warps multiply.
//
//   kDivided                    what the two blocks of a cluster divide between them
//   kRowStep, kHeightStep       a tile's rows, and a block's, are computed in multiples of these
//   Shared                      a SharedMemory, with whatever else the math needs
//   Sums                        a thread's float32 sums, as an epilogue's Finish gets them
//   kScaled                     whether a warp must call `scales.Load` at each step
//   Run(product, shared, warp)  for each tile, waits for and releases every stage, calls Finish,
//                               and sends the share's chunks if that returns true
template <typename M, typename P>
using Math =
    std::void_t<Is<decltype(M::kDivided), Divided>, Is<decltype(M::kRowStep), int>,
                Is<decltype(M::kHeightStep), int>, Is<decltype(M::kScaled), bool>, typename M::Sums,
                decltype(Given<M>().Run(Given<P>(), Mutable<typename M::Shared>(), 0))>;

template <typename M>
using ScaledMath =
    decltype(Given<M>().scales.Load(Given<Share>(), 0, Mutable<typename M::Shared>().ScalesAt(0)));

// An epilogue has two parts.
//
//   Finish(share, warp, sums)             runs on the math warps, for a tile with a reduction. If
//   it
//                                         returns true, they round the sums and send them in
//                                         chunks.
//   Drain<kWarps>(share, warp, receiver)  runs on the epilogue's warps, for every tile. Each warp
//                                         must acquire and release just the chunks that were sent.
template <typename E, typename M>
using Epilogue = std::void_t<
    Is<decltype(Given<E>().Finish(Given<Share>(), 0, Mutable<typename M::Sums>())), bool>,
    decltype(Given<E>().template Drain<1>(Given<Share>(), 0, Mutable<ChunkReceiver<M>>()))>;

// The contracts can be broken.
struct Nothing {};
static_assert(!kValid<Schedule, Nothing> && !kValid<Loader, Nothing> &&
              !kValid<GatherLoader, Nothing> && !kValid<TmaRowLoader, Nothing> &&
              !kValid<Math, Nothing, Nothing> && !kValid<ScaledMath, Nothing>);

}  // namespace contract

template <typename P>
constexpr bool KeepsContracts() {
  using contract::kValid;
  using Math = typename P::Math;
  using Rows = typename P::Rows;
  using Columns = typename P::Columns;
  static_assert(kValid<contract::Schedule, typename P::Schedule>, "not a schedule");
  static_assert(kValid<contract::Math, Math, P>, "not a math policy");
  static_assert(!Math::kScaled || kValid<contract::ScaledMath, Math>, "no loader of scales");
  static_assert(kValid<contract::Epilogue, typename P::Epilogue, Math>, "not an epilogue");
  static_assert(kValid<contract::Loader, Rows> && kValid<contract::Loader, Columns>,
                "not a loader");
  static_assert(
      Rows::kGathers ? kValid<contract::GatherLoader, Rows> : kValid<contract::TmaRowLoader, Rows>,
      "not a loader of rows");
  static_assert(Columns::kGathers ? kValid<contract::GatherLoader, Columns>
                                  : kValid<contract::TmaColumnLoader, Columns, Math>,
                "not a loader of columns");

  // How they must fit together.
  constexpr bool kDividesRows = Math::kDivided == Divided::kRows;
  static_assert(kDividesRows ? !Columns::kGathers : !Rows::kGathers,
                "the blocks share one operand by multicast, so it cannot be gathered");
  static_assert(!(P::kGathers && Math::kScaled), "the same warps would copy tokens and scales");
  static_assert(!Math::kScaled || (Rows::kMajor == Major::K && Columns::kMajor == Major::K),
                "wgmma transposes only 16-bit operands");
  static_assert(Math::kRowStep == Math::kHeightStep * (kDividesRows ? kClusterSize : 1) &&
                    kTileSize % Math::kRowStep == 0,
                "the blocks' heights must add up to a tile's");
  static_assert(sizeof(typename P::Shared) <= 227 * 1024, "a block has no more shared memory");
  static_assert(P::kFirstMathWarp % 4 == 0, "wgmma and setmaxnreg take whole warpgroups");
  static_assert(
      kWarpSize * (4 * P::kLoaderRegisters + (P::kFirstMathWarp - 4) * P::kEpilogueRegisters +
                   kMathWarps * P::kMathRegisters) <=
          64 * 1024,
      "an SM has no more registers");
  static_assert(std::is_trivially_copyable_v<P>, "a product is passed to the kernel as bytes");
  return true;
}

}  // namespace te_jax::sm90
