#include "cuda/common/elements.cuh"
#include "cuda/serving/kernel.cuh"

namespace te_jax::serving {
namespace {

// 16-bit weights, which wgmma reads where TMA leaves them.
template <typename T>
struct PlainWeights {
  using Element = T;
  using S = Shape<kShortTile>;
  static constexpr bool kIsTransposed = false, kTakesUpdate = false, kHasHelpers = false;
  static constexpr int kDepth = 64;
  static constexpr int kMostBlocks = 3;
  static constexpr int kHeightStep = S::kRows;

  struct Stage {
    Block strips[2];
    Rows<S::kRows> rows[1];
  };
  struct Spare {};

  __device__ static int Offset(int warp, int strip) { return strip * kStripColumns + 16 * warp; }

  __device__ static void Load(const Product& p, const Work& work, int step, Stage& stage, Spare&,
                              const Cursor<Stage>& ring) {
    ring.Full().arrive_and_expect_tx(sizeof(stage.strips));
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      LoadBox<S>(p.value_maps[strip], ring.Full(), &stage.strips[strip],
                 work.Column<S>(p, 0, strip), step * kDepth, work.group);
    }
  }

  template <int kHeight>
  __device__ __forceinline__ static void Multiply(Cursor<Stage>& ring, Spare&, int steps, int,
                                                  Sums<S::kRows>& sums) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.Advance()) {
      const Stage& stage = ring.WaitFull();
      const Operand<Major::MN> strips(stage.strips);
      for (auto& strip : sums) sm90::FenceRegisters(strip);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2 * sm90::kSlices; ++i) {
        sm90::Wgmma<T, kHeight, kHeight>(strips.At(i % 2, i / 2), stage.rows[0].Slice(i / 2),
                                         sums[i % 2], true);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      for (auto& strip : sums) sm90::FenceRegisters(strip);
      ring.Release(ring.slot());
    }
  }
};

}  // namespace

Kernel PlainKernel(DType type, int tile_rows) {
  if (tile_rows != kShortTile) return {};
  return WithElementType(type, [](auto x) { return KernelOf<PlainWeights<decltype(x)>>(); });
}

}  // namespace te_jax::serving
