#pragma once

#include <cstdint>

#include "cuda/serving/instructions.cuh"
#include "cuda/serving/product.h"
#include "cuda/serving/ring.cuh"

namespace te_jax::serving {

// LoRA's term, as further steps of a 4-bit product. Each takes 16 elements of the rank, whose
// 16-bit factors fill the room of a stage's words. Every height of tile multiplies them alike.
template <typename Weights>
class UpdateSteps {
  using S = typename Weights::S;
  using Stage = typename Weights::Stage;
  static constexpr int kVectors = kUpdateDepth / kVectorSize;
  static constexpr int kBytes = S::kWarpgroups * 2 * kStripColumns * kVectors * sizeof(Vector);
  static_assert(kBytes <= sizeof(Stage::words));

 public:
  __device__ static void Load(const Product& p, const Work& work, int step, Stage& stage,
                              const Cursor<Stage>& ring) {
    ring.Full().arrive_and_expect_tx(kBytes);
#pragma unroll
    for (int i = 0; i < S::kWarpgroups * Weights::kBoxes; ++i) {
      const int warpgroup = i / Weights::kBoxes, box = i % Weights::kBoxes;
      const int column = work.Column<S>(p, warpgroup, box), first = step * kUpdateDepth;
      LoadBox<S>(p.factor_maps[box], ring.Full(), stage.words[warpgroup][box],
                 Weights::kIsTransposed ? first : column, Weights::kIsTransposed ? column : first,
                 work.group);
    }
  }

  // `thread` counts those that copy rows.
  __device__ static void CopyRows(const Product& p, const Work& work, int step, Stage& stage,
                                  int thread) {
    const int64_t vectors = p.problem.update.rank / kVectorSize;
    const int own = thread % kVectors, vector = step * kVectors + own;
    const Vector* source = static_cast<const Vector*>(p.problem.update.rows) +
                           work.first_row * vectors + Min<int64_t>(vector, vectors - 1);
#pragma unroll 1
    for (int row = thread / kVectors; row < work.rows; row += S::kRowWarps * kWarpSize / kVectors) {
      CopyVector(true, stage.rows[0].Address(row, own), source + row * vectors, vector < vectors);
    }
  }

  __device__ __forceinline__ static void Multiply(Cursor<Stage>& ring, int steps, int warp,
                                                  Sums<S::kRows>& sums) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.Advance()) {
      const Stage& stage = ring.WaitFull();
      uint32_t a[2][4];
#pragma unroll
      for (int strip = 0; strip < 2; ++strip) ReadFactors(stage, warp, strip, a[strip]);
#pragma unroll
      for (int top = 0; top < S::kRows; top += 16) {
        const int row = top + Lane() / 16 * 8 + Lane() % 8;
        uint32_t b[4];
        LoadMatrices(stage.rows[0].vectors[row][Swizzle(row, Lane() / 8 % 2)], b);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int strip = i % 2, octet = i / 2;
          Mma<typename Weights::Element>(a[strip], b + 2 * octet,
                                         sums[strip] + top / 2 + 4 * octet);
        }
      }
      ring.ReleaseAfterLoads();
    }
  }

 private:
  // As the four 8x8 matrices of mma's left operand.
  __device__ __forceinline__ static void ReadFactors(const Stage& stage, int warp, int strip,
                                                     uint32_t (&a)[4]) {
    const auto& boxes = stage.words[warp / kWarpgroupWarps];
    const int own = warp % kWarpgroupWarps;
    if constexpr (Weights::kIsTransposed) {
      const int column = Weights::Offset(own, strip) + Lane() % 16;
      LoadMatrices(reinterpret_cast<const Vector*>(boxes)[column * kVectors + Lane() / 16], a);
    } else {
      const auto& box = reinterpret_cast<const Rows<kUpdateDepth>&>(boxes[strip]);
      const int k = Lane() / 16 * 8 + Lane() % 8;
      LoadTransposedMatrices(box.vectors[k][Swizzle(k, 2 * own + Lane() / 8 % 2)], a);
    }
  }
};

}  // namespace te_jax::serving
